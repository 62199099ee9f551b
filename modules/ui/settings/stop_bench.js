// The stop workbench: the stops in effect, and where each would cut the last reply.
/** @import { Widget } from "../shared/widget.js" */
/** @import { Inspection, MarkedText, Stop, StopBenchServer } from "./types.d.ts" */
import { listen, make, say } from "../shared/dom.js";
import { coalesced, debounced } from "../shared/scheduling.js";
import { visible } from "./visible.js";

const SOURCES = { field: "From the field", template: "From the chat's template and names", preset: "From the preset" };
const HUES = [25, 255, 145, 305, 80, 200];

/** @param {string} stop */
const quoted = (stop) => JSON.stringify(stop);

/** Give an element the colour of a stop. @param {HTMLElement} element @param {string} stop @param {Stop[]} stops */
function coloured(element, stop, stops) {
  element.style.setProperty("--hue", String(HUES[stops.findIndex(([text]) => text === stop) % HUES.length]));
  return element;
}

/** @param {Inspection} inspection @param {Stop[]} others */
function makeChips({ stops = [], texts = [], ended_at }, others) {
  const matched = new Set([ended_at, ...texts.flatMap(({ pieces }) => pieces.flatMap((piece) => piece.stops))]);
  const chips = stops.map(([stop, source]) => {
    const chip = make(
      "li",
      { className: `chip ${source}`, title: `${quoted(stop)}. ${SOURCES[source]}.` },
      ...visible(stop),
    );
    chip.classList.toggle("matched", matched.has(stop));
    return coloured(chip, stop, stops);
  });
  const firstOther = stops.findIndex(([, source]) => source !== "field");
  const sources = [...new Set(others.map(([, source]) => source))].join(" and ");
  return firstOther < 0
    ? chips
    : chips.toSpliced(firstOther, 0, make("li", { className: "note" }, `From the ${sources}:`));
}

/** @param {MarkedText} text @param {string} title @param {Stop[]} stops */
function makeFigure({ pieces, winner }, title, stops) {
  const nodes = pieces.map(({ text, stops: covering, kept }) => {
    if (!covering.length) return make("span", { className: kept ? "" : "lost" }, text);
    const mark = make(
      "mark",
      { title: covering.map(quoted).join(", ") },
      ...visible(text),
      text.endsWith("\n") ? "\n" : "",
    );
    return coloured(mark, covering.find((stop) => stop === winner) ?? covering[0], stops);
  });
  nodes[pieces.findIndex((piece) => !piece.kept)]?.classList.add("cut");
  const verdict = winner === null ? "no stop would cut it now" : `would end at ${quoted(winner)}`;
  const caption = make("figcaption", { className: "note" }, `${title}: ${verdict}`);
  return make("figure", {}, caption, make("pre", { tabIndex: 0, ariaLabel: title }, ...nodes));
}

/** @param {Widget<unknown>} widget @param {Inspection & {error?: string}} inspection @param {Stop[]} others */
function draw({ find, findAll }, inspection, others) {
  const { mistake, stops = [], texts = [], ended_at, error } = inspection;
  const titles = texts.length > 1 ? ["Raw text", "After extensions"] : ["Reply"];
  const lacking = mistake ? "Correct the field first." : "There is no reply here yet.";
  const ending = ended_at && `It ended at ${quoted(ended_at)}, which was left out.`;
  find(".chips").replaceChildren(...makeChips(inspection, others));
  find(".mistake").hidden = !mistake;
  if (mistake) find(".mistake").replaceChildren(mistake[0], make("mark", {}, ...visible(mistake[1])), mistake[2]);
  find(".texts").replaceChildren(...texts.map((text, index) => makeFigure(text, titles[index], stops)));
  say(find(".verdict"), error ?? (texts.length ? ending : lacking));
  for (const cut of findAll("pre .cut")) cut.parentElement?.scrollTo({ top: cut.offsetTop - 48 });
}

/** @param {Widget<StopBenchServer>} widget */
export function start(widget) {
  const { page, server } = widget;
  const fold = widget.find("details");
  /** The stops that come from the template and the preset. @type {Stop[]} */
  let others = [];
  let isStale = false;

  const inspect = coalesced(async () => {
    const field = page.settings.custom_stopping_strings ?? "";
    const conversation = fold.open ? page.conversation : null;
    draw(widget, await server.inspect({ field, others, conversation }), others);
  });
  const refresh = coalesced(async () => {
    const chat = page.kind === "chat" ? page.chat : null;
    others = (await server.other_stops({ preset: page.settings.preset ?? null, chat })).others ?? [];
    await inspect();
  });
  // A refresh builds the whole prompt, so it waits for a reply to end: it would delay the first token.
  const refreshSoon = debounced(() => {
    isStale = page.isBusy;
    if (!isStale) refresh();
  }, 250);

  page.on("settings", (names) => {
    if (names.includes("preset")) refreshSoon();
    else if (names.includes("custom_stopping_strings")) inspect();
  });
  page.on(["conversation", "model", "options", "files"], refreshSoon);
  page.on("busy", () => {
    if (page.isBusy) return;
    if (isStale) refreshSoon();
    else if (fold.open) inspect();
  });
  page.on("saved", () => fold.open && inspect());
  listen(fold, "toggle", inspect);
  refreshSoon();
}
