// Unsent messages, in the browser's store. Each tab writes only its own, and takes over another's for a chat that it opens.
const TAB = newTicket();
const EARLIER_TAB = sessionStorage.getItem("tokenloom.tab"); // this one, before it was reloaded
const drafts = new Map(); // by chat. These keep the files that the browser's store has no room for
sessionStorage.setItem("tokenloom.tab", TAB);

const draftKey = (chat, tab = TAB) => `tokenloom.draft.${FOLDER}.${chat}.${tab}`;
const isBlank = (draft) => !draft.text && !draft.opening && !draft.attachments.length && !draft.sent;

function storeDraft(chat, draft) {
  drafts.set(chat, draft);
  if (isBlank(draft)) return localStorage.removeItem(draftKey(chat));
  const dated = { ...draft, time: Date.now() };
  if (!keepLocally(draftKey(chat), dated)) keepLocally(draftKey(chat), { ...dated, attachments: [], sent: draft.sent && { ...draft.sent, files: 0 } });
}

function loadDraft(chat) {
  if (drafts.has(chat) && !isBlank(drafts.get(chat))) return drafts.get(chat);
  const isForChat = (key) => key.startsWith(draftKey(chat, "")) || key === `tokenloom.draft.${chat}`; // the latter names no folder
  const age = (key) => (key === draftKey(chat, EARLIER_TAB) ? -Infinity : -(keptLocally(key)?.time ?? 0));
  const [key] = Object.keys(localStorage).filter(isForChat).sort((first, second) => age(first) - age(second));
  const { text = "", opening = "", attachments = [], sent = null } = (key && keptLocally(key)) ?? {};
  storeDraft(chat, { text, opening, attachments, sent });
  if (key && key !== draftKey(chat)) localStorage.removeItem(key);
  return drafts.get(chat);
}

// Another tab took a draft over, but this one is still open and has it too.
window.addEventListener("storage", ({ key, newValue }) => {
  for (const [chat, draft] of drafts) if (key === draftKey(chat) && newValue === null) storeDraft(chat, draft);
});
