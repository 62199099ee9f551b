// Connects a document's buttons and shortcuts to it.
/** @import { Widget } from "../shared/widget.js" */
/** @import { OpenDocument } from "./document.js" */
/** @import { DocumentFrame, DocumentServer } from "./types.d.ts" */
import { alternativesPopover } from "../loom/alternatives.js";
import { receiptDialog } from "../loom/receipt.js";
import { childrenOf, focusUnlessTouch, listen } from "../shared/dom.js";
import { drawVersions } from "../shared/drawing.js";
import { readingLabel } from "../shared/following.js";

/** Focus the text, in whichever view it is shown. @param {Widget<unknown>} widget @param {OpenDocument} doc */
export function focusText({ find }, { box }) {
  focusUnlessTouch(box.area.offsetParent ? box.area : find(".blocks"));
}

/** @param {Widget<unknown>} widget @param {OpenDocument} doc @param {DocumentFrame} frame */
export function drawControls({ find }, doc, frame) {
  const { isBusy } = doc.mode;
  const progress = frame.waiting ? "Waiting for the model…" : frame.written ? "Writing…" : readingLabel(frame);
  find(".title").textContent = frame.title || "Untitled";
  find(".ending").textContent = isBusy ? progress : frame.ending;
  find(".ending").title = frame.ending;
  find(".show-receipt").hidden = isBusy || !frame.reply;
  find("button.regenerate").disabled = !frame.reply;
  find("button.undo").disabled = !frame.can_undo && doc.isSaved;
  find("button.redo").disabled = !frame.can_redo;
  find("button.weave").disabled = find("button.continue").disabled = isBusy;
  drawVersions(find(".versions"), frame.versions, frame.head);
}

/** @param {Widget<DocumentServer>} widget @param {OpenDocument} doc */
export function handleControls(widget, doc) {
  const { page, server, find, onClick, onSingleClick } = widget;
  const { box, mode } = doc;
  const showReceipt = receiptDialog(widget, doc);
  const showAlternatives = alternativesPopover(widget, doc, showReceipt);
  const hasTokens = doc.kind === "notebook"; // the Default tab's box holds only the prompt

  async function showAlternativesAtCaret() {
    await doc.save();
    const at = box.area.selectionStart;
    const token = await server.token_at({ document: doc.id, cursor: box.cursorAt(at) });
    token.error ? page.notify(token.error) : showAlternatives(token, box.backdrop.rangeAt(at), box.area);
  }

  /**
   * The button may be hidden by its action, so the focus returns to the text.
   * @param {string} selector @param {() => unknown} action
   */
  function onAction(selector, action) {
    onSingleClick(selector, () => {
      action();
      focusText(widget, doc);
    });
  }

  mode.onShortcut(({ key: exactKey, code, target, shiftKey, ctrlKey, metaKey, altKey }) => {
    const [isCommand, key] = [ctrlKey || metaKey, exactKey.toLowerCase()];
    const card =
      altKey && !find(".weaving").hidden && childrenOf(find(".strands"))[Number(code.replace("Digit", "")) - 1];
    if (key === "escape" && mode.isBusy) doc.follower.stopReply();
    else if (key === "enter" && isCommand) doc.ask(shiftKey ? "weave" : "regenerate");
    else if (key === "enter" && (shiftKey || altKey)) doc.ask(altKey ? "continue" : "generate");
    else if (isCommand && !altKey && (key === "z" || key === "y")) doc.walk(key === "y" || shiftKey ? "redo" : "undo");
    else if (isCommand && key === "." && target === box.area && hasTokens) showAlternativesAtCaret();
    else if (card) card.click();
    else return false;
    return true;
  });
  for (const action of ["generate", "continue", "weave", "regenerate"]) onAction(`.${action}`, () => doc.ask(action));
  onAction(".stop", () => doc.follower.stopReply());
  for (const action of ["undo", "redo"]) onClick(`.${action}`, () => doc.walk(action));
  listen(find(".versions"), "click", ({ target }) => {
    if (target instanceof HTMLButtonElement && target.value) doc.walk("version", Number(target.value));
  });
  onSingleClick(
    ".show-receipt",
    () => doc.frame && showReceipt((doc.view === "raw" && box.replyAtCaret()) || doc.frame.reply),
  );
  // After a mouse click on a control, typing goes on in the text.
  listen(mode.root, "click", ({ detail, target }) => {
    if (detail && target.closest(".strands, .tree, .actions")) focusText(widget, doc);
  });
  // Ours replaces the browser's undo, which knows nothing of generated text.
  listen(box.area, "beforeinput", (event) => {
    if (!event.inputType.startsWith("history")) return;
    event.preventDefault();
    doc.walk(event.inputType === "historyUndo" ? "undo" : "redo");
  });
  listen(box.area, "input", () => (find("button.undo").disabled = false));
  listen(box.area, "click", ({ ctrlKey, metaKey }) => (ctrlKey || metaKey) && hasTokens && showAlternativesAtCaret());
}
