// The message that is being written. Each chat has its own, which the browser keeps until the server has stored it.
const box = find("textarea.message");
const opening = find(".opening input");
let chat = null;
let attachments = [];
let sent = null; // the request that the draft went out with
let reading = 0; // files that are still on their way
let readAheadFor = null;

const draftKey = (id) => `tokenloom.draft.${id}`;
const question = () => ({ text: box.value, attachments, opening: opening.value });

function keepDraft() {
  box.style.height = "";
  if (box.value) box.style.height = `${box.scrollHeight}px`;
  if (chat === null) return;
  const draft = { ...question(), sent };
  if (!draft.text && !draft.opening && !attachments.length && !sent) return localStorage.removeItem(draftKey(chat));
  try {
    localStorage.setItem(draftKey(chat), JSON.stringify(draft));
  } catch {
    // The browser's store is small. The files are still on the user's disk.
    localStorage.setItem(draftKey(chat), JSON.stringify({ ...draft, attachments: [], sent: sent && { ...sent, files: 0 } }));
  }
}

// What was typed before the first chat had opened stays in the box.
function takeDraft(id) {
  const draft = JSON.parse(localStorage.getItem(draftKey(id))) ?? {};
  if (chat !== null || !box.value) box.value = draft.text ?? "";
  [chat, sent, opening.value] = [id, draft.sent ?? null, draft.opening ?? ""];
  find(".opening").hidden = !opening.value;
  setAttachments(draft.attachments ?? []);
}

// The text leaves its box only once the server has stored it.
function settleDraft(frame) {
  if (!sent || frame.ticket !== sent.ticket) return;
  const { isSuggestion, text, files } = sent;
  if (isSuggestion) box.value = frame.suggestion ?? box.value;
  else if (frame.accepted && box.value.startsWith(text)) box.value = box.value.slice(text.length);
  const isStored = frame.accepted && !isSuggestion;
  if (isStored || !frame.busy) sent = null;
  setAttachments(isStored ? attachments.slice(files) : attachments);
}

function setAttachments(files) {
  attachments = files;
  const chips = files.map((file) => {
    const chip = fileChip(file.name);
    const remove = make("button", { className: "icon", ariaLabel: `Remove ${file.name}` });
    remove.dataset.icon = "close";
    remove.onclick = () => {
      setAttachments(attachments.filter((other) => other !== file));
      box.focus();
    };
    chip.append(remove);
    return chip;
  });
  const pending = reading ? [fileChip(`Reading ${counted(reading, "file")}…`)] : [];
  find(".composer .files").replaceChildren(...chips, ...pending);
  keepDraft();
}

async function attach(files) {
  const [target, problems] = [chat, []];
  reading += files.length;
  setAttachments(attachments);
  for (const file of files) {
    const result = await upload("attachment", file);
    reading--;
    if (result.error) problems.push(result.error);
    setAttachments(result.error || chat !== target ? attachments : [...attachments, result]);
  }
  showProblem(problems.join(" "));
  box.focus();
  readAhead();
}

// The model reads the character, the history and the files from the first keystroke on.
function readAhead() {
  const state = [chat, drawn.get(list.lastElementChild)?.id, ...attachments.map((file) => file.name)].join();
  if (busy || chat === null || state === readAheadFor || !(box.value || attachments.length)) return;
  readAheadFor = state;
  call("read_ahead", { chat, ...question(), settings: settings() });
}

function toggleOpening() {
  const row = find(".opening");
  row.hidden = !row.hidden;
  opening.value = "";
  keepDraft();
  (row.hidden ? box : opening).focus();
}

box.addEventListener("input", keepDraft);
box.addEventListener("input", readAhead);
opening.addEventListener("input", keepDraft);
box.addEventListener("paste", (event) => {
  if (event.clipboardData.files.length && !event.clipboardData.types.includes("text/plain")) attach([...event.clipboardData.files]);
});
takeFiles(find(".attach"), root, attach);
for (const change of ["model", "options", "files"]) hear(change, () => (readAheadFor = null));
