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
  showBeside(menu, (opener = anchor));
  buttons[0].focus();
});

function closeMenu() {
  menu.hidePopover();
  opener.focus();
}

menu.addEventListener("keydown", (event) => walkMenu(event, [...menu.children], closeMenu));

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
