// Typing goes to the server as edits. The browser keeps each one until the server has stored it.
const CONTEXT = 32; // characters around an edit, as modules/notebook/edits.py expects
const PAUSE_MS = 600;
const LONGEST_WAIT_MS = 2500;
const RETRY_MS = 2000;
const kind = element.closest("#notebook, #default").id;
const outboxPrefix = `tokenloom.edits.${FOLDER}.${kind}.`;
const outboxKey = `${outboxPrefix}${Date.now()}.${newTicket()}`;
const otherTabs = new BroadcastChannel(`tokenloom.${FOLDER}.${kind}`);
let opened = null; // the document
let shape = null; // its version, as far as the box has it
let outbox = takeLeftEdits();
let timer;
let typedSince = null;

const isSaved = () => !outbox.length && !isComposing && !pieces.some(isTyped);
const characters = (text) => text.length - (text.match(/[\ud800-\udbff][\udc00-\udfff]/g)?.length ?? 0);
const inTurn = inOrder();

// Those of a tab that was closed before it could save. One that is still open may send them too, and they count once.
function takeLeftEdits() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(outboxPrefix) || key.startsWith(`tokenloom.edits.${kind}.`)).sort(); // the latter name no folder
  const edits = keys.flatMap((key) => keptLocally(key) ?? []);
  keys.forEach((key) => localStorage.removeItem(key));
  return edits;
}

// If the browser's store has no room, leaving the page asks first.
function keepOutbox() {
  if (outbox.length) keepLocally(outboxKey, outbox);
  else localStorage.removeItem(outboxKey);
}

const placeIn = (before, after) => ({
  start: characters(before),
  before: [...before.slice(-2 * CONTEXT)].slice(-CONTEXT).join(""),
  after: [...after.slice(0, 2 * CONTEXT)].slice(0, CONTEXT).join(""),
});

// Each edit is told as it meets the text: after those to its left, and before those to its right.
function collectEdits() {
  let position = 0;
  pieces.forEach((piece, index) => {
    if (isTyped(piece) && piece.text !== piece.replaced) {
      const after = pieces.slice(index + 1).map((later) => later.replaced ?? later.text).join("");
      const edit = { removed: piece.replaced, text: piece.text, ticket: newTicket(), document: opened };
      outbox.push({ ...placeIn(shownText.slice(0, position), after), ...edit });
    }
    position += piece.text.length;
  });
  pieces = pieces.filter((piece) => piece.text || piece.reply).map(({ replaced, ...piece }) => piece);
  typedSince = null;
  keepOutbox();
}

function saveLater(delay) {
  clearTimeout(timer);
  timer = setTimeout(() => (isComposing ? saveLater(PAUSE_MS) : inTurn(save).then((isStored) => isStored || saveLater(RETRY_MS))), delay);
}

// Whether all is stored.
async function save() {
  const wasTyped = pieces.some(isTyped);
  collectEdits();
  if (!outbox.length && !wasTyped) return true;
  const edits = [...outbox];
  const frame = await call("save", { ...place(), edits, length: characters(shownText) });
  if (frame.error) {
    showProblem(frame.error === NO_ANSWER ? "Not saved yet: the server does not answer. Your text is kept in this browser." : `Not saved. ${frame.error}`);
    saveLater(RETRY_MS);
    return false;
  }
  outbox = outbox.slice(edits.length);
  keepOutbox();
  if (problem.textContent.startsWith("Not saved")) showProblem(null);
  if (frame.is_merged) notify("That passage was also changed elsewhere. Both texts are kept.");
  receive(frame);
  return true;
}

keepOutbox();
// Another tab took the edits over, but may close before it has sent them.
window.addEventListener("storage", ({ key }) => key === outboxKey && keepOutbox());
box.addEventListener("input", () => {
  typedSince ??= Date.now();
  saveLater(Math.min(PAUSE_MS, typedSince + LONGEST_WAIT_MS - Date.now()));
});
box.addEventListener("blur", () => isSaved() || inTurn(save));
window.addEventListener("pagehide", collectEdits);
window.addEventListener("beforeunload", (event) => {
  collectEdits();
  if (outbox.length) inTurn(save);
  if (outbox.length && !localStorage.getItem(outboxKey)) event.preventDefault();
});
