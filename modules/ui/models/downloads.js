// The list of downloads.
/** @import { Widget } from "../shared/widget.js" */
/** @import { ModelsState } from "./state.js" */
/** @import { Download } from "./types.d.ts" */
import { find, make } from "../shared/dom.js";
import { dotted } from "../shared/drawing.js";
import { drawRows, formatBytes, update } from "./formatting.js";
import { loadButton } from "./listing.js";

/** @param {number} seconds */
function timeLeft(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s left`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min left` : `${(seconds / 3600).toFixed(1)} h left`;
}

/** @param {Download} download */
function describe({ state, done, total, speed, retry_in }) {
  const bytes = total && `${formatBytes(done)} of ${formatBytes(total)}`;
  const pace = retry_in
    ? [`The server is busy. Trying again in ${retry_in} s`]
    : [speed && `${formatBytes(speed)}/s`, speed && total && timeLeft((total - done) / speed)];
  const details = {
    running: [bytes || "Asking for its files", ...pace],
    cancelled: ["Cancelled", bytes],
    done: ["Downloaded", total && formatBytes(total)],
    failed: [done && bytes],
  };
  return dotted(details[state]);
}

/**
 * A download's main button, if it has one.
 * @param {ModelsState} models @param {Download} download @returns {[string, () => unknown] | []}
 */
function mainButton(models, { name, model, state, done, choices }) {
  const restart = () => models.send("start_download", { name });
  if (state === "running") return ["Cancel", () => models.send("cancel_download", { name })];
  if (state === "cancelled") return ["Resume", restart];
  if (state === "failed") return Object.keys(choices).length ? [] : [done ? "Resume" : "Try again", restart];
  const arrived = models.listing.models.find((each) => each.name === model);
  if (!arrived) return [];
  const [verb, load] = loadButton(models, arrived);
  return [verb, async () => (await load()) && models.send("discard_download", { name })];
}

/** @param {ModelsState} models @param {HTMLElement} row @param {Download} download */
function drawDownload(models, row, download) {
  const { name, state, done, total, error } = download;
  const files = Object.entries(download.choices).sort((a, b) => a[1] - b[1]);
  const hasProgress = total && state !== "done" && (done || state === "running");
  const discard = () => models.send("discard_download", { name });
  const discardVerb = state === "done" || (state === "failed" && !done) ? "Dismiss" : "Discard";
  const [verb, onclick] = mainButton(models, download);
  row.className = state;
  update(find(".title", row), name);
  update(find(".meta", row), files.length ? "Choose one of its files." : describe(download));
  update(find(".why", row), download.note);
  update(find(".problem", row), !files.length && error);
  update(find(".act", row), verb);
  Object.assign(find("progress", row), {
    hidden: !hasProgress,
    max: total || 1,
    value: done,
    ariaLabel: `Download of ${name}`,
  });
  Object.assign(find(".act", row), { ariaLabel: `${verb} the download ${name}`, onclick });
  Object.assign(find(".discard", row), {
    title: discardVerb,
    ariaLabel: `${discardVerb} ${name}`,
    hidden: state === "running",
    onclick: discard,
  });
  if (row.dataset.files === String(files)) return;
  row.dataset.files = String(files);
  const choices = files.map(([file, size]) => {
    const choose = async () =>
      (await models.send("start_download", { name: `${name.split(":")[0]}/${file}` })) && discard();
    return make("button", { className: "choice", onclick: choose }, `${file} · ${formatBytes(size)}`);
  });
  find(".files", row).replaceChildren(...choices);
}

/** @param {Widget<unknown>} widget @param {ModelsState} models */
export function drawDownloads({ find, clone }, models) {
  const downloads = models.status?.downloads ?? [];
  drawRows(find(".downloads"), downloads, () => clone("download"), drawDownload.bind(null, models));
}
