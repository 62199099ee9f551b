// Shared by the chat and the documents, and put before their own scripts. Each of those defines `draw(frame)`, and
// `place()`, which says what it is looking at.
const root = find(".mode");
const PATIENCE_MS = 8000;
let busy = false;
let asked = null; // the newest request: answers to older ones are stale
let awaited = null; // the request whose reply may yet fail
let follower = null;
let patience;

function setBusy(value) {
  busy = value;
  root.classList.toggle("busy", value);
}

function showProblem(message) {
  say(find(".mode > .problem"), message);
}

function requestReply(intent) {
  setBusy(true);
  showProblem(null);
  follower = null;
  patience = setTimeout(() => receive({ error: NO_ANSWER }), PATIENCE_MS);
  asked = awaited = Math.random();
  trigger("submit", { ...intent, request: asked });
  return asked;
}

function receive(frame) {
  clearTimeout(patience);
  setBusy(Boolean(frame.busy));
  if (frame.error) showProblem(frame.error);
  if (awaited && frame.ticket === awaited && !frame.busy) {
    showProblem(frame.failure);
    awaited = null;
  }
  draw(frame);
  follower = null;
  if (frame.busy) follow(frame);
}

async function follow({ version, live }) {
  const mine = (follower = {});
  for (let tries = 0; follower === mine; tries++) {
    const frame = await server.follow({ ...place(), version, live }).catch(() => null);
    if (follower !== mine) return;
    if (!frame || tries) showProblem(frame ? null : NO_ANSWER);
    if (frame) return receive(frame);
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

function listen() {
  const take = () => {
    if (props.value && (props.value.request ?? asked) === asked) receive(props.value);
  };
  watch("value", take);
  take();
}

// One button takes the other's place, so the second half of a double click must not count.
function onClick(selector, handle) {
  find(selector).addEventListener("click", (event) => event.detail > 1 || handle());
}

function onShortcut(handle) {
  document.addEventListener("keydown", (event) => {
    const elsewhere = event.target.closest("dialog, .menu, .sidebar [role]");
    if (root.offsetParent && !event.isComposing && !event.defaultPrevented && !elsewhere && handle(event)) event.preventDefault();
  });
}

// Follow new text only while the reader is at the bottom.
function keepingBottom(scroller, change) {
  const atBottom = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (atBottom) scroller.scrollTop = scroller.scrollHeight;
}
