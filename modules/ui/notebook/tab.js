// What the user does in a document.
const output = find(".output");
let latest = {}; // the newest frame
let wantsCaret = false; // whether the next text is the user's own doing
let isAsking = false;

const place = () => ({ document: opened, shape });
const conversation = () => opened;
const branchAt = (token) => ask("branch", token);

function tellPage() {
  const { dataset } = document.body;
  const before = `${dataset.kind} ${dataset.document}`;
  if (root.offsetParent) Object.assign(dataset, { kind, document: opened ?? "" });
  else if (dataset.kind === kind) ["kind", "document"].forEach((name) => delete dataset[name]);
  if (before !== `${dataset.kind} ${dataset.document}`) announce("conversation");
}

function drawText(frame) {
  if (frame.pieces && isSaved()) {
    let end;
    keepingBottom(paper, () => (end = setPieces(frame.pieces)));
    shape = frame.shape;
    if (!wantsCaret || (busy && !frame.live)) return;
    end = (frame.reply === frame.head ? endOf(frame.head) : null) ?? end;
    if (!output) box.setSelectionRange(end, end);
    if (!output) reveal(end);
    wantsCaret = false;
  } else if (frame.growing !== undefined && !isComposing) keepingBottom(paper, () => growReply(frame.live, frame.growing));
  if (!frame.pieces) shape = frame.shape;
}

// Appending keeps the selection and the scroll position.
function drawOutput(text) {
  const { start, end, text: added } = difference(output.value, text);
  if (text !== output.value) keepingBottom(output, () => output.setRangeText(added, start, end));
}

function draw(frame) {
  if (frame.document === undefined) return;
  const [before, isOther] = [latest, frame.document !== opened];
  if (isOther) [opened, cut, measured] = [frame.document, 0, null];
  if (isOther) clearReader();
  latest = frame;
  drawText(frame);
  if (isOther) box.setSelectionRange(shownText.length, shownText.length);
  if (isOther) paper.scrollTop = paper.scrollHeight;
  if (output) drawOutput(frame.output);
  find(".title").textContent = frame.title || "Untitled";
  find(".ending").textContent = frame.waiting ? "Waiting for the model…" : busy ? (frame.written ? "Writing…" : "Reading…") : frame.ending;
  find(".ending").title = frame.ending;
  find(".show-receipt").hidden = busy || !frame.reply;
  find(".regenerate").disabled = !frame.reply;
  find(".undo").disabled = !frame.can_undo && isSaved();
  find(".redo").disabled = !frame.can_redo;
  find(".weave").disabled = find(".continue").disabled = busy;
  drawVersions(find(".versions"), frame.versions, frame.head);
  drawStrands(frame);
  drawCount(frame.written);
  look();
  if (frame.title !== before.title) announce("chats");
  if (String(frame.shape) === String(before.shape) && !isOther) return;
  tellPage();
  announce("saved");
  drawTree();
  measure();
  otherTabs.postMessage({ document: opened, shape: frame.shape });
}

function open(intent) {
  return inTurn(async () => {
    if (opened && !(await save())) return;
    box.readOnly = true;
    follower = null;
    const frame = await call("open_document", intent);
    const left = outbox.splice(0);
    showProblem(frame.error);
    receive(frame);
    if (frame.error === NO_ANSWER && !opened) showProblem("The server does not answer. Your document opens when it is back.");
    outbox = left;
    if (outbox.length && opened) await save();
    box.readOnly = !opened;
    if (!opened) setTimeout(() => opened || open(intent), RETRY_MS);
  });
}

async function importFiles(files) {
  for (const file of files) {
    const { document: added, error } = await upload("document", file, { kind });
    if (error) return showProblem(error);
    await open({ document: added });
  }
}

function refresh() {
  inTurn(async () => {
    const frame = opened && !busy && (await call("show", place()));
    if (frame && !frame.error && !busy) receive(frame);
  });
}

function ask(action, more = {}) {
  const interrupts = action === "regenerate" || action === "branch";
  if (!opened || isAsking || (busy && !interrupts)) return;
  isAsking = true;
  inTurn(async () => {
    const at = cursor();
    if (await save()) {
      wantsCaret = true;
      requestReply({ action, ...place(), cursor: at, ...more });
      await requesting;
    }
  }).then(() => (isAsking = false));
}

function walk(action, message) {
  inTurn(async () => {
    if (!opened || !(await save())) return;
    wantsCaret = true;
    const frame = await call("walk", { action, ...place(), message });
    showProblem(frame.error);
    if (!frame.error || frame.error === NO_ANSWER) receive(frame);
  });
}

// The reply that the caret is in, or else the newest.
function replyAtCaret() {
  let position = 0;
  const here = view() === "raw" && pieces.find((piece) => (position += piece.text.length) >= box.selectionEnd);
  return here?.reply || latest.reply;
}

async function alternativesAtCaret() {
  await inTurn(save);
  const at = box.selectionStart;
  const token = await call("token_at", { document: opened, cursor: placeIn(shownText.slice(0, at), shownText.slice(at)) });
  token.error ? notify(token.error) : showAlternatives(token, rangeAt(at), box);
}

function refocus() {
  if (matchMedia("(hover: hover)").matches) (box.offsetParent ? box : blocks).focus({ preventScroll: true });
}

// The button that was pressed may be gone, so the focus goes back to the text.
function act(action) {
  action();
  refocus();
}

function insertPrompt(text) {
  setView("raw");
  typeInto(box, text);
}

// The end of the text stays in sight when a weave or the tree takes some of its room.
function holdBottom(scroller) {
  let height = 0;
  new ResizeObserver(() => {
    const lost = height - scroller.clientHeight;
    height = scroller.clientHeight;
    if (lost > 0 && isNearBottom(scroller, lost)) scroller.scrollTop = scroller.scrollHeight;
  }).observe(scroller);
}

onShortcut((event) => {
  const [isCommand, key] = [event.ctrlKey || event.metaKey, event.key.toLowerCase()];
  const strand = event.altKey && !weaving.hidden && find(".strands").children[event.code.replace("Digit", "") - 1];
  if (key === "escape" && busy) stop();
  else if (key === "enter" && isCommand) ask(event.shiftKey ? "weave" : "regenerate");
  else if (key === "enter" && (event.shiftKey || event.altKey)) ask(event.altKey ? "continue" : "generate");
  else if (isCommand && !event.altKey && (key === "z" || key === "y")) walk(key === "y" || event.shiftKey ? "redo" : "undo");
  else if (isCommand && key === "." && event.target === box && !output) alternativesAtCaret();
  else if (strand) strand.click();
  else return false;
  return true;
});
for (const action of ["generate", "continue", "weave", "regenerate"]) onClick(`.${action}`, () => act(() => ask(action)));
onClick(".stop", () => act(stop));
for (const action of ["undo", "redo"]) find(`.${action}`).addEventListener("click", () => walk(action));
find(".versions").addEventListener("click", ({ target }) => target.value && walk("version", Number(target.value)));
onClick(".show-receipt", () => showReceipt(replyAtCaret()));
onClick(".extras", () =>
  openMenu(find(".extras"), [
    ["Memory, note and lore", "pin", () => announce("story")],
    ["Insert a saved prompt", "file", () => pickPrompt(find(".extras"), insertPrompt)],
    ["Show prompt", "eye", showPrompt],
    ["Export as text", "download", () => inTurn(save).then(() => download("document", { document: opened, suffix: ".txt" }))],
  ]),
);
// After a click on a control, typing goes on in the text.
root.addEventListener("click", (event) => event.detail && event.target.closest(".strands, .tree, .actions") && refocus());
// The browser's own history knows nothing of generated text.
box.addEventListener("beforeinput", (event) => {
  if (!event.inputType.startsWith("history")) return;
  event.preventDefault();
  walk(event.inputType === "historyUndo" ? "undo" : "redo");
});
box.addEventListener("input", () => (find(".undo").disabled = wantsCaret = false));
box.addEventListener("click", (event) => (event.ctrlKey || event.metaKey) && !output && alternativesAtCaret());
takeDrops(root, importFiles);
otherTabs.onmessage = ({ data }) => data.document === opened && String(data.shape) !== String(shape) && refresh();
hear("renamed", refresh);
window.addEventListener("focus", refresh);
new ResizeObserver(() => {
  tellPage();
  measureSoon();
}).observe(root);
for (const scroller of [paper, reader, output].filter(Boolean)) holdBottom(scroller);
takeErrands(kind, ({ files, ...intent }) => (files ? importFiles(files) : open(intent)).then(refocus), () => open({}));
