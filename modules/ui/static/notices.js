// What floats above the page: menus, short notices and the report of an import.
const TOAST_MS = 4000;
const UNDO_MS = 15_000;
const menu = find(".menu");
const toast = find(".toast");
const report = find(".report");
let opener;
let undo;
let fading;

hear("menu", ({ anchor, items }) => {
  const buttons = items.map(([label, icon, action]) => {
    const button = make("button", { textContent: label, role: "menuitem", tabIndex: -1 });
    button.dataset.icon = icon;
    button.onclick = () => {
      closeMenu();
      action();
    };
    return button;
  });
  menu.replaceChildren(...buttons);
  menu.showPopover();
  const box = (opener = anchor).getBoundingClientRect();
  const fitsBelow = box.bottom + menu.offsetHeight + 8 < innerHeight;
  menu.style.top = `${Math.max(fitsBelow ? box.bottom + 4 : box.top - menu.offsetHeight - 4, 8)}px`;
  menu.style.left = `${Math.max(Math.min(box.left, innerWidth - menu.offsetWidth - 8), 8)}px`;
  buttons[0].focus();
});

function closeMenu() {
  menu.hidePopover();
  opener.focus();
}

menu.addEventListener("keydown", (event) => {
  const items = [...menu.children];
  const here = items.indexOf(document.activeElement);
  const next = { ArrowDown: here + 1, ArrowUp: here - 1, Home: 0, End: -1 }[event.key];
  if (next !== undefined) items.at(next % items.length).focus();
  else if (event.key === "Escape" || event.key === "Tab") closeMenu();
  else return;
  event.preventDefault();
  event.stopPropagation();
});

hear("notice", (notice) => {
  undo = notice.undo;
  find("span", toast).textContent = notice.text;
  find(".undo").hidden = !undo;
  toast.showPopover();
  clearTimeout(fading);
  fading = setTimeout(() => toast.hidePopover(), undo ? UNDO_MS : TOAST_MS + 30 * notice.text.length);
});

function takeBack() {
  toast.hidePopover();
  undo();
}

find(".undo").addEventListener("click", takeBack);
document.addEventListener("keydown", (event) => {
  const isUndo = (event.ctrlKey || event.metaKey) && event.key === "z" && !event.target.value;
  if (!isUndo || !undo || !toast.matches(":popover-open")) return;
  event.preventDefault();
  takeBack();
});

// Chats go last, so that they find the characters and lorebooks that came with them.
hear("import", async (files) => {
  const list = find("ul", report);
  const results = [];
  list.replaceChildren();
  if (files.length > 1) report.showModal();
  for (const file of files.toSorted((a, b) => a.name.endsWith(".jsonl") - b.name.endsWith(".jsonl"))) {
    const result = await upload("import", file, { chat: openChat() ?? 0 });
    const { kind, name, is_new, note, error } = result;
    const outcome = is_new ? `Added the ${kind} “${name}”` : `The ${kind} “${name}” is already here`;
    const row = make("li", { textContent: error ?? `${outcome}${note ? `, but ${note}` : ""}.` });
    row.dataset.icon = error ? "alert" : "check";
    list.append(row);
    results.push(result);
  }
  const [first] = results;
  if (files.length === 1 && (first.error || first.note)) report.showModal();
  else if (files.length === 1) notify(list.textContent);
  announce("files", results.find((result) => result.kind)?.kind);
  if (files.length === 1 && first.chat) visit("chat", { chat: first.chat });
});
find(".close", report).addEventListener("click", () => report.close());
