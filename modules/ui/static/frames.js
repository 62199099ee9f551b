// Shared by the chat and the documents, and put before their own scripts.
const find = (selector) => element.querySelector(selector);
const root = find(".mode");
const SILENCE_MS = 8000; // a live stream sends a frame at least once a second
let busy = false;
let silence;

function setBusy(value) {
  busy = value;
  root.classList.toggle("busy", value);
  for (const box of element.querySelectorAll("[data-locked-while-busy]")) box.readOnly = value;
  clearTimeout(silence);
  if (value) silence = setTimeout(giveUp, SILENCE_MS);
}

function giveUp() {
  setBusy(false);
  showProblem("The server does not answer. Your text is still here: try again when it is back.");
}

function showProblem(message) {
  const problem = find(".mode > .problem");
  problem.textContent = message ?? "";
  problem.hidden = !message;
}

function request(intent) {
  const id = Math.random();
  showProblem(null);
  trigger("submit", { ...intent, request: id });
  return id;
}

function onFrame(draw) {
  const receive = () => {
    const frame = props.value;
    if (!frame) return;
    setBusy(Boolean(frame.busy));
    showProblem(frame.error);
    draw(frame);
  };
  watch("value", receive);
  receive();
}

function onShortcut(handle) {
  document.addEventListener("keydown", (event) => {
    if (root.offsetParent && !event.isComposing && handle(event)) event.preventDefault();
  });
}

// Follow new text only while the reader is at the bottom.
function keepingBottom(scroller, change) {
  const atBottom = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (atBottom) scroller.scrollTop = scroller.scrollHeight;
}
