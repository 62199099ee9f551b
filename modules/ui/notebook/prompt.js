/** @import { Widget } from "../shared/widget.js" */
/** @import { OpenDocument } from "./document.js" */
/** @import { DocumentServer, Measurement } from "./types.d.ts" */
import { listen, say } from "../shared/dom.js";
import { counted } from "../shared/drawing.js";
import { coalesced, debounced } from "../shared/scheduling.js";
import { copy } from "../transfers.js";
import { codeUnits } from "./edits.js";

/** @param {Measurement & {isToCursor: boolean}} measured @param {number} written The reply's tokens so far. */
function describeCount({ tokens, dropped_tokens, limit, is_exact, isToCursor }, written) {
  const count = counted(tokens + dropped_tokens + written, "token");
  const total = `${is_exact ? "" : "About "}${count}${isToCursor ? " to the cursor" : ""}`;
  if (dropped_tokens) return `${total}, ${(tokens + written).toLocaleString()} in view`;
  return limit ? `${total} of ${limit.toLocaleString()}` : total;
}

/**
 * The prompt that a document would make: its count of tokens, where the context cuts the text, and "Show prompt".
 * @param {Widget<DocumentServer>} widget @param {OpenDocument} doc @param {() => unknown} onCutMoved
 */
export function promptView({ page, server, find, onClick }, doc, onCutMoved) {
  const { box, mode } = doc;
  const dialog = find("dialog.preview");
  /** @type {(Measurement & {isToCursor: boolean}) | null} */
  let measured = null;

  function drawCount(written = 0) {
    find(".count").hidden = !measured;
    if (measured) find(".count").textContent = describeCount(measured, written);
  }

  const measure = coalesced(async () => {
    if (mode.isBusy || !doc.id || !mode.isShown || !doc.isSaved) return;
    const [{ id, cursor }, { text }] = [doc, box];
    const answer = await server.measure({ document: id, cursor, settings: page.settings });
    if (mode.isBusy || id !== doc.id || text !== box.text) return;
    const oldCut = measured?.cut;
    measured = answer.error ? null : { ...answer, isToCursor: Boolean(cursor) };
    say(find(".warning"), answer.warnings?.join("\n"));
    box.setCut(codeUnits(text, answer.cut ?? 0));
    drawCount();
    if (oldCut !== measured?.cut) onCutMoved();
  });

  async function show() {
    await Promise.all([doc.save(), page.saveOptions()]);
    const { prompt, lore, error } = await server.measure({
      document: doc.id,
      cursor: doc.cursor,
      settings: page.settings,
    });
    if (error) return mode.showProblem(error);
    say(find(".preview .note"), lore.length ? `Lore in use: ${lore.join("; ")}.` : null);
    find(".preview pre").textContent = prompt;
    dialog.showModal();
  }

  const measureSoon = debounced(measure, 250);
  page.on(["model", "options", "files", "settings"], measureSoon);
  listen(box.area, "keyup", measureSoon);
  listen(box.area, "pointerup", measureSoon);
  new ResizeObserver(measureSoon).observe(mode.root);
  onClick(".count", show);
  onClick(".preview .copy", () => copy(page, find(".preview pre").textContent));
  onClick(".preview .close", () => dialog.close());
  return { measure, drawCount, show, cut: () => measured?.cut ?? 0, clear: () => (measured = null) };
}
