// What floats above the page: menus, toasts and the report of an import.
/** @import { Widget } from "../shared/widget.js" */
import { childrenOf, listen, make, withIcon } from "../shared/dom.js";
import { handleMenuKey, showBeside } from "../shared/popovers.js";
import { upload } from "../transfers.js";

const TOAST_MS = 4000;
const UNDO_MS = 15_000;

/** @param {Widget} widget */
export function start(widget) {
  startMenu(widget);
  startToast(widget);
  widget.page.on("import", (files) => importFiles(widget, files));
  widget.onClick(".report .close", () => widget.find("dialog.report").close());
}

/** @param {Widget} widget */
function startMenu({ page, find }) {
  const menu = find(".menu");
  /** @type {HTMLElement} */
  let opener;

  function close() {
    menu.hidePopover();
    opener.focus();
  }

  page.on("menu", ({ anchor, items }) => {
    const buttons = items.map(([label, icon, action]) => {
      const onclick = () => {
        close();
        action();
      };
      return withIcon(icon, make("button", { role: "menuitem", tabIndex: -1, onclick }, label));
    });
    opener = anchor;
    menu.replaceChildren(...buttons);
    showBeside(menu, anchor);
    buttons[0].focus();
  });
  listen(menu, "keydown", (event) => handleMenuKey(event, childrenOf(menu), close));
}

/** @param {Widget} widget */
function startToast({ page, find, onClick }) {
  const toast = find(".toast");
  /** @type {(() => unknown) | undefined} */
  let undo;
  let timer = 0;

  function runUndo() {
    toast.hidePopover();
    undo?.();
  }

  page.on("notice", (notice) => {
    undo = notice.undo;
    find(".toast span").textContent = notice.text;
    find(".undo").hidden = !undo;
    toast.showPopover();
    clearTimeout(timer);
    timer = setTimeout(() => toast.hidePopover(), undo ? UNDO_MS : TOAST_MS + 30 * notice.text.length);
  });
  onClick(".undo", runUndo);
  listen(document, "keydown", (event) => {
    const isInText = "value" in event.target && event.target.value;
    const isUndo = (event.ctrlKey || event.metaKey) && event.key === "z" && !isInText;
    if (!isUndo || !undo || !toast.matches(":popover-open")) return;
    event.preventDefault();
    runUndo();
  });
}

/** @param {Widget} widget @param {File[]} files */
async function importFiles({ page, find }, files) {
  const [report, list] = [find("dialog.report"), find(".report ul")];
  const results = [];
  list.replaceChildren();
  if (files.length > 1) report.showModal();
  // Chats go last, so that they find the characters and lorebooks that came with them.
  for (const file of files.toSorted((a, b) => Number(a.name.endsWith(".jsonl")) - Number(b.name.endsWith(".jsonl")))) {
    const result = await upload("import", file, { chat: page.chat ?? 0 });
    const { kind, name, is_new, note, error } = result;
    const outcome = is_new ? `Added the ${kind} “${name}”` : `The ${kind} “${name}” is already here`;
    const text = error ?? `${outcome}${note ? `, but ${note}` : ""}.`;
    list.append(withIcon(error ? "alert" : "check", make("li", {}, text)));
    results.push(result);
  }
  const only = results.length === 1 ? results[0] : null;
  if (only?.error || only?.note) report.showModal();
  else if (only) page.notify(list.textContent);
  page.emit("files", results.find((result) => result.kind)?.kind);
  if (only?.chat) page.openTab("chat", { chat: only.chat });
}
