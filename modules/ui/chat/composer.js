// The message that is being written. Each chat has its own, which the browser keeps until the server has stored it.
const box = find("textarea.message");
const opening = find(".opening input");
let chat = null;
let attachments = [];
let sent = null; // the request that the draft went out with
let readAheadFor = null;
const reading = new Map(); // by chat: how many files are still on their way

const filesOnTheirWay = () => reading.get(chat) ?? 0;
const question = () => ({ text: box.value, attachments, opening: opening.value });

function keepDraft() {
  box.style.height = "";
  if (box.value) box.style.height = `${box.scrollHeight}px`;
  if (chat !== null) storeDraft(chat, { ...question(), sent });
}

// What was typed before the first chat had opened stays in the box.
function takeDraft(id) {
  const draft = loadDraft(id);
  const early = chat === null ? question() : { text: "", attachments: [] };
  [chat, sent, opening.value] = [id, draft.sent, draft.opening];
  box.value = [draft.text, early.text].filter(Boolean).join("\n\n");
  find(".opening").hidden = !opening.value;
  setAttachments([...draft.attachments, ...early.attachments]);
}

// The text leaves its box only once the server has stored it.
function settleDraft(frame) {
  if (!sent || ![frame.ticket, frame.stored].includes(sent.ticket)) return;
  const { isSuggestion, text, files } = sent;
  const isStored = !isSuggestion && (frame.stored === sent.ticket || frame.accepted);
  if (isSuggestion) box.value = frame.suggestion ?? box.value;
  else if (isStored && box.value.startsWith(text)) box.value = box.value.slice(text.length);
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
  const pending = filesOnTheirWay() ? [fileChip(`Reading ${counted(filesOnTheirWay(), "file")}…`)] : [];
  find(".composer .files").replaceChildren(...chips, ...pending);
  keepDraft();
}

// A file belongs to the chat that was open when it was given.
async function attach(files) {
  const [home, problems] = [chat, []];
  reading.set(home, filesOnTheirWay() + files.length);
  setAttachments(attachments);
  for (const file of files) {
    const result = await upload("attachment", file);
    const [added, isHere] = [result.error ? [] : [result], home === null || home === chat];
    reading.set(home, reading.get(home) - 1);
    if (result.error) problems.push(result.error);
    if (isHere) setAttachments([...attachments, ...added]);
    else storeDraft(home, { ...drafts.get(home), attachments: [...drafts.get(home).attachments, ...added] });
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
