const SAVE_MS = 600;
const box = find(".text");
const output = find(".output");
let draft = null;
let unsaved = false;
let timer;
let saving = Promise.resolve();

function save() {
  saving = saving.then(async () => {
    if (!unsaved || busy) return;
    const text = box.value;
    const result = await server.save({ text, draft }).catch(() => null);
    if (!result || result.error) return showProblem(result?.error ?? "Not saved: the server does not answer.");
    draft = result.draft;
    unsaved = box.value !== text;
  });
}

async function generate() {
  if (busy || box.readOnly) return;
  setBusy(true);
  clearTimeout(timer);
  await saving;
  box.scrollTop = box.scrollHeight;
  request({ action: "generate", text: box.value, draft });
}

// Appending keeps the selection and the scroll position. A textarea holds every line break as LF.
function show(area, stored) {
  const text = stored.replace(/\r\n?/g, "\n");
  const end = area.value.length;
  const caretAtEnd = area.selectionStart === end;
  if (text === area.value) return;
  keepingBottom(area, () => {
    if (text.startsWith(area.value)) area.setRangeText(text.slice(end), end, end, caretAtEnd ? "end" : "preserve");
    else area.value = text;
  });
}

onFrame((frame) => {
  find(".ending").textContent = frame.waiting ? "Waiting for the model…" : (frame.ending ?? "");
  if (frame.text === undefined) return;
  [draft, unsaved] = [null, false];
  show(box, frame.text);
  if (output) show(output, frame.output);
});

onShortcut((event) => {
  if (event.key === "Escape" && busy) return server.stop();
  return event.key === "Enter" && event.shiftKey && generate();
});

find(".generate").addEventListener("click", generate);
find(".stop").addEventListener("click", () => server.stop());
box.addEventListener("input", () => {
  unsaved = true;
  clearTimeout(timer);
  timer = setTimeout(save, SAVE_MS);
});
box.addEventListener("blur", save);
window.addEventListener("beforeunload", (event) => {
  if (unsaved) event.preventDefault();
});

request({ action: "show" });
