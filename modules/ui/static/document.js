const SAVE_MS = 600;
const RETRY_MS = 2000;
const box = find(".text");
const output = find(".output");
let head; // the stored version that the box started from
let draft = null;
let unsaved = false;
let timer;
let saving = Promise.resolve();

const place = () => ({});

function saveLater(delay) {
  clearTimeout(timer);
  timer = setTimeout(save, delay);
}

function save(overrule = false) {
  return (saving = saving.then(async () => {
    if (!unsaved) return;
    const text = box.value;
    const result = await server.save({ text, head, draft, overrule }).catch(() => null);
    showProblem(result ? result.error : "Not saved yet: the server does not answer.");
    find(".conflict").hidden = !result?.conflict;
    if (result?.conflict) return;
    if (!result || result.error) return saveLater(RETRY_MS);
    ({ head, draft } = result);
    unsaved = box.value !== text;
  }));
}

async function refresh() {
  await saving;
  const [known, before] = [head, asked];
  const frame = unsaved || busy ? null : await server.follow({ version: -1 }).catch(() => null);
  if (frame && !unsaved && !busy && head === known && asked === before) receive(frame);
  else if (head === undefined) setTimeout(refresh, RETRY_MS);
}

async function generate() {
  if (box.readOnly) return;
  box.readOnly = true;
  await save();
  if (unsaved) return (box.readOnly = false);
  box.scrollTop = box.scrollHeight;
  requestReply({ text: box.value, head });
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

function draw(frame) {
  box.readOnly = busy;
  find(".conflict").hidden = !frame.conflict;
  find(".ending").textContent = frame.waiting ? "Waiting for the model…" : (frame.ending ?? "");
  if (frame.text === undefined) return;
  if (frame.head !== head) [head, draft] = [frame.head, null];
  show(box, frame.text);
  if (output) show(output, frame.output);
}

onShortcut((event) => {
  if (event.key === "Escape" && busy) return server.stop();
  return event.key === "Enter" && event.shiftKey && generate();
});
onClick(".generate", generate);
onClick(".stop", () => server.stop());
onClick(".prompts", () => pickPrompt(find(".prompts"), (text) => typeInto(box, text)));
onClick(".mine", () => {
  unsaved = true;
  save(true);
});
onClick(".theirs", () => {
  unsaved = false;
  showProblem(null);
  refresh();
});
box.addEventListener("input", () => {
  unsaved = true;
  saveLater(SAVE_MS);
});
box.addEventListener("blur", () => save());
window.addEventListener("focus", refresh);
window.addEventListener("beforeunload", (event) => unsaved && event.preventDefault());

refresh();
