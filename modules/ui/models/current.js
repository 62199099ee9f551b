// The card of the loaded model: its state, memory and speed.
/** @import { Widget } from "../shared/widget.js" */
/** @import { Speed, Status, Usage } from "./types.d.ts" */
import { find, findAll } from "../shared/dom.js";
import { formatBytes, update } from "./formatting.js";

/** @param {HTMLElement} place @param {Usage | null} usage */
function drawMemory(place, usage) {
  place.hidden = !usage;
  if (!usage) return;
  const { ours, free, total } = usage;
  const [ourBar, othersBar] = findAll("i", place);
  find("b", place).textContent = formatBytes(ours);
  find(".note", place).textContent = `${formatBytes(free)} free of ${formatBytes(total)}`;
  ourBar.style.width = `${(100 * ours) / total}%`;
  othersBar.style.width = `${(100 * Math.max(total - free - ours, 0)) / total}%`;
}

/** @param {HTMLElement} place @param {Speed} speed */
function drawSpeed(place, { now, decode, prompt }) {
  const speed = now.length ? now.reduce((sum, each) => sum + each) : decode;
  const current = now.length > 1 ? `now, in ${now.length} replies` : "now";
  const when = now.length ? current : decode ? "in the last reply" : "no reply yet";
  find("b", place).textContent = speed ? `${speed.toFixed(1)} tokens/s` : "–";
  find(".note", place).textContent = prompt ? `${when}\nreads ${Math.round(prompt).toLocaleString()} tokens/s` : when;
}

/** @param {Widget<unknown>} widget @param {Status} status */
export function drawCurrentModel({ find }, status) {
  const { state, name, label, description, failure, previous, fraction, draft, context } = status;
  const progress = find(".current progress");
  const limit = context ? `${context.toLocaleString()} tokens` : "No known limit";
  find(".current").dataset.state = state;
  find(".current h2").textContent = name || "No model is loaded";
  find(".description").textContent =
    description ?? (state === "absent" ? "Load one from the list, or download one." : label);
  progress.hidden = state !== "loading" && state !== "downloading";
  if (fraction == null) progress.removeAttribute("value");
  else progress.value = fraction;
  update(find(".failure"), failure);
  update(find(".back"), previous && `Go back to ${previous}`);
  find(".cancel-load").hidden = state !== "downloading";
  find(".own-options").hidden = !["ready", "failed"].includes(state);
  update(find(".unload"), { ready: "Unload", failed: "Dismiss" }[state]);
  find(".suggestion").hidden = !draft || status.downloads.some((each) => each.name === draft);
  find(".suggestion span").textContent =
    `Download ${draft} as this model's draft model: the same text, usually sooner.`;
  find(".context b").textContent = state === "ready" ? limit : "–";
  drawMemory(find(".memory"), status.memory);
  drawMemory(find(".gpu"), status.gpu);
  drawSpeed(find(".speed"), status.speed);
}
