// The Notebook and Default tabs: connects the open document to its views, to the page and to other browser tabs.
/** @import { DocumentCommand } from "../shared/types.d.ts" */
/** @import { Widget } from "../shared/widget.js" */
/** @import { DocumentFrame, DocumentServer } from "./types.d.ts" */
import { pickSavedPrompt } from "../library/saved_prompts.js";
import { isNearBottom, keepingBottom, listen, scrollToBottom } from "../shared/dom.js";
import { typeInto } from "../shared/fields.js";
import { download, onDrop, upload } from "../transfers.js";
import { drawControls, focusText, handleControls } from "./controls.js";
import { OpenDocument } from "./document.js";
import { difference } from "./edits.js";
import { promptView } from "./prompt.js";
import { readerView, treeView, weaveView } from "./views.js";

/** Replace only what changed, which keeps the selection. @param {HTMLTextAreaElement} output @param {string} text */
function drawOutput(output, text) {
  const { start, end, text: added } = difference(output.value, text);
  if (text !== output.value) keepingBottom(output, () => output.setRangeText(added, start, end));
}

/** Keep the end of a text in sight when a weave or the tree takes some of its room. @param {HTMLElement} scroller */
function holdBottom(scroller) {
  let height = 0;
  new ResizeObserver(() => {
    const lost = height - scroller.clientHeight;
    height = scroller.clientHeight;
    if (lost > 0 && isNearBottom(scroller, lost)) scrollToBottom(scroller);
  }).observe(scroller);
}

/** @param {Widget<DocumentServer>} widget */
export function start(widget) {
  const { page, find, findAll } = widget;
  const doc = new OpenDocument(widget, draw);
  const { kind, mode } = doc;
  const prompt = promptView(widget, doc, () => reader.refresh());
  const reader = readerView(widget, doc, prompt.cut);
  const tree = treeView(widget, doc);
  const weave = weaveView(widget, doc);
  const otherTabs = new BroadcastChannel(`tokenloom.${page.folder}.${kind}`);

  const updatePageState = () => (mode.isShown ? page.showDocument(kind, doc.id) : page.hideDocument(kind));

  /** @param {DocumentFrame} frame @param {DocumentFrame | null} previous */
  function draw(frame, previous) {
    const isOther = frame.document !== previous?.document;
    if (isOther) {
      prompt.clear();
      reader.clear();
    }
    if (frame.output !== undefined) drawOutput(find("textarea.output"), frame.output);
    drawControls(widget, doc, frame);
    weave.draw(frame);
    prompt.drawCount(frame.written);
    reader.refresh();
    if (frame.title !== previous?.title) page.emit("chats");
    if (!isOther && String(frame.shape) === String(previous?.shape)) return;
    updatePageState();
    page.emit("saved");
    tree.refresh();
    prompt.measure();
    otherTabs.postMessage({ document: frame.document, shape: frame.shape });
  }

  /** @param {File[]} files */
  async function importFiles(files) {
    for (const file of files) {
      const { document: added, error } = await upload("document", file, { kind });
      if (error) return mode.showProblem(error);
      await doc.open({ document: added });
    }
  }

  /** @param {DocumentCommand} command */
  async function runCommand({ files, ...command }) {
    await (files ? importFiles(files) : doc.open(command));
    focusText(widget, doc);
  }

  /** @param {string} view */
  const showView = (view) => reader.show(view).then(prompt.measure);

  /** @param {string} text */
  function insertPrompt(text) {
    showView("raw");
    typeInto(doc.box.area, text);
  }

  const exportText = () => doc.save().then(() => download(page, "document", { document: doc.id, suffix: ".txt" }));

  handleControls(widget, doc);
  for (const button of findAll(".views button")) listen(button, "click", () => showView(button.value));
  widget.onSingleClick(".extras", () =>
    page.openMenu(find(".extras"), [
      ["Memory, note and lore", "pin", () => page.emit("story")],
      ["Insert a saved prompt", "file", () => pickSavedPrompt(widget, find(".extras"), insertPrompt)],
      ["Show prompt", "eye", prompt.show],
      ["Export as text", "download", exportText],
    ]),
  );
  onDrop(mode.root, importFiles);
  otherTabs.onmessage = ({ data }) =>
    data.document === doc.id && String(data.shape) !== String(doc.shape) && doc.refresh();
  page.on("renamed", () => doc.refresh());
  listen(window, "focus", () => doc.refresh());
  new ResizeObserver(updatePageState).observe(mode.root);
  findAll(".paper, .reader, .output").forEach(holdBottom);
  page.onCommand(kind, runCommand, () => doc.open({}));
}
