const PAGE = 100;
const DAY = 24 * 3600;
const EXPORTS = { chat: { Markdown: ".md", JSON: ".json" }, document: { text: ".txt", Markdown: ".md" } };
const search = find(".search input");
let count = PAGE;
let asked = null;
let shown = null;
let shownKind = openKind();

const noun = () => (openKind() === "chat" ? "chat" : "document");
const show = (chat, message) => visit(openKind(), { [noun()]: chat?.id, message });

// The list is of documents while the Notebook or Default tab is shown.
function nameParts() {
  for (const part of findAll("[data-text]")) part.textContent = part.dataset.text.replace("#", noun());
  search.ariaLabel = `Search ${noun()}s`;
  find("nav").ariaLabel = noun() === "chat" ? "Chats" : "Documents";
  document.querySelector("#chats > .toggle-button")?.setAttribute("aria-label", find("nav").ariaLabel);
  find(".browse").hidden = noun() !== "chat";
  find("[type=file]").accept = noun() === "chat" ? ".json,.jsonl" : ".txt,.md,text/*";
}

function period({ pinned, updated }) {
  const days = (new Date().setHours(24, 0, 0, 0) / 1000 - updated) / DAY;
  if (pinned) return "Pinned";
  return days < 1 ? "Today" : days < 2 ? "Yesterday" : days < 8 ? "Last 7 days" : "Older";
}

async function mark(chat, marks) {
  const { error } = await call("mark", { chat: chat.id, ...marks });
  announce("renamed");
  await refresh();
  say(find(".problem"), error);
  return !error;
}

function rename(chat, row) {
  const input = make("input", { value: chat.title, ariaLabel: noun() === "chat" ? "Chat name" : "Document name", maxLength: 200 });
  const finish = async (keep) => {
    input.onblur = null;
    input.remove();
    if (keep && input.value !== chat.title) await mark(chat, { title: input.value });
    if (document.activeElement === document.body) find(`[data-id="${chat.id}"] .open`)?.focus();
  };
  input.onblur = () => finish(true);
  input.onkeydown = (event) => {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    finish(event.key === "Enter");
  };
  row.prepend(input);
  input.focus();
  input.select();
}

async function restore(chat) {
  if (await mark(chat, { deleted: false })) visit(chat.kind, { [chat.kind === "chat" ? "chat" : "document"]: chat.id });
}

async function remove(chat) {
  if (!(await mark(chat, { deleted: true }))) return;
  if (chat.id === openConversation()) show();
  else search.focus();
  notify(noun() === "chat" ? "Chat deleted." : "Document deleted.", () => restore(chat));
}

function drawRow(chat, isDeleted = false) {
  const row = stamp(".chat");
  const [open, options] = [find(".open", row), find(".options", row)];
  const title = chat.title || (noun() === "chat" ? "New chat" : "Untitled");
  row.dataset.id = chat.id;
  find(".title", row).textContent = open.title = title;
  find(".detail", row).textContent = chat.excerpt || chat.character;
  find(".detail", row).classList.toggle("excerpt", Boolean(chat.excerpt));
  open.onclick = () => (isDeleted ? restore(chat) : show(chat, chat.message ?? undefined));
  Object.assign(options, { ariaLabel: `Options for ${title}`, hidden: isDeleted });
  options.onclick = () =>
    openMenu(options, [
      ["Rename", "edit", () => rename(chat, row)],
      [chat.pinned ? "Unpin" : "Pin", "pin", () => mark(chat, { pinned: !chat.pinned })],
      ...Object.entries(EXPORTS[noun()]).map(([name, suffix]) => [`Export as ${name}`, "download", () => download(noun(), { [noun()]: chat.id, suffix })]),
      ["Delete", "trash", () => remove(chat)],
    ]);
  return row;
}

function markOpen() {
  for (const row of findAll(".rows .chat")) row.ariaCurrent = Number(row.dataset.id) === openConversation() ? "true" : null;
}

async function refresh() {
  const mine = (asked = {});
  const listing = await call("listing", { kind: openKind(), query: search.value, count });
  const { chats, more, deleted = [], days, error } = listing;
  if (asked !== mine || error || JSON.stringify(listing) === shown || find(".rows input")) return;
  shown = JSON.stringify(listing);
  const focused = document.activeElement.closest("#chat-list .chat")?.dataset.id;
  const rows = chats.flatMap((chat, index) => {
    const isFirst = !search.value.trim() && (!index || period(chats[index - 1]) !== period(chat));
    return [...(isFirst ? [make("li", { className: "period", textContent: period(chat) })] : []), drawRow(chat)];
  });
  find(".rows").replaceChildren(...rows);
  find(".nothing").hidden = chats.length > 0 || !search.value.trim();
  find(".more").hidden = !more;
  find(".more").textContent = search.value.trim() ? "Show more results" : `Show older ${noun()}s`;
  find(".deleted").hidden = !deleted.length;
  find(".deleted .note").textContent = `Kept for ${days} days. Open one to bring it back.`;
  find(".deleted ul").replaceChildren(...deleted.map((chat) => drawRow(chat, true)));
  markOpen();
  if (focused) find(`.rows [data-id="${focused}"] .open`)?.focus();
}

ignoreSecondClicks(element);
find(".new").addEventListener("click", () => visit(openKind(), { is_new: true }));
find(".browse").addEventListener("click", () => visit("library", { kind: "character" }));
find(".more").addEventListener("click", () => refresh((count += PAGE)));
search.addEventListener("input", debounced(refresh, 120));
search.addEventListener("keydown", (event) => event.key === "Enter" && refresh().then(() => find(".rows .open")?.click()));
find("nav").addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const stops = [search, ...findAll(".rows .open")];
  if (!step || !stops.includes(event.target)) return;
  event.preventDefault();
  stops[stops.indexOf(event.target) + step]?.focus();
});
document.addEventListener("keydown", async (event) => {
  if (!(event.ctrlKey || event.metaKey) || event.key !== "k") return;
  event.preventDefault();
  document.querySelector("#chats:not(.open) > .toggle-button")?.click();
  await focusSoon(search);
  search.select();
});
takeFiles(find(".import"), find("nav"), (files) => (noun() === "chat" ? announce("import", files) : visit(openKind(), { files })));
hear("conversation", () => {
  if (shownKind !== openKind()) {
    [shown, shownKind] = [null, openKind()];
    find(".rows").replaceChildren();
  }
  nameParts();
  markOpen();
  refresh();
});
hear("chats", refresh);
hear("files", refresh);
window.addEventListener("focus", refresh);
nameParts();
refresh();
