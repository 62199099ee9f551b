// A row of the list, and what its menu does.
/** @import { PageState } from "../shared/page_state.js" */
/** @import { MenuItem } from "../shared/types.d.ts" */
/** @import { Widget } from "../shared/widget.js" */
/** @import { ChatListServer, Marks, Row } from "./types.d.ts" */
import { find, make, say } from "../shared/dom.js";
import { download } from "../transfers.js";

const EXPORTS = { chat: { Markdown: ".md", JSON: ".json" }, document: { text: ".txt", Markdown: ".md" } };

/**
 * What the list holds: documents while the Notebook or Default tab is shown, and else chats.
 * @param {PageState} page
 */
export const listedNoun = (page) => (page.kind === "chat" ? "chat" : "document");

/** Return a function that draws a row. @param {Widget<ChatListServer>} widget @param {() => Promise<void>} refresh */
export function rowDrawer(widget, refresh) {
  const { page, server } = widget;
  const noun = () => listedNoun(page);
  const title = () => (noun() === "chat" ? "Chat" : "Document");

  /** @param {Row} chat */
  function open({ id, kind, message }) {
    page.openTab(kind, kind === "chat" ? { chat: id, message: message ?? undefined } : { document: id });
  }

  /** Returns whether the change was stored. @param {Row} chat @param {Marks} marks */
  async function mark(chat, marks) {
    const { error } = await server.mark({ chat: chat.id, ...marks });
    page.emit("renamed");
    await refresh();
    say(widget.find(".problem"), error);
    return !error;
  }

  /** @param {Row} chat @param {HTMLElement} row */
  function rename(chat, row) {
    const input = make("input", { value: chat.title, ariaLabel: `${title()} name`, maxLength: 200 });
    /** @param {boolean} keep */
    const finish = async (keep) => {
      input.onblur = null;
      input.remove();
      if (keep && input.value !== chat.title) await mark(chat, { title: input.value });
      if (document.activeElement === document.body) widget.findOptional(`[data-id="${chat.id}"] .open`)?.focus();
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

  /** @param {Row} chat */
  async function restore(chat) {
    if (await mark(chat, { deleted: false })) open({ ...chat, message: null });
  }

  /** @param {Row} chat */
  async function remove(chat) {
    if (!(await mark(chat, { deleted: true }))) return;
    if (chat.id === page.conversation) page.openTab(page.kind, {});
    else widget.find(".search input").focus();
    page.notify(`${title()} deleted.`, () => restore(chat));
  }

  /** @param {Row} chat @returns {MenuItem[]} */
  const exports = (chat) =>
    Object.entries(EXPORTS[noun()]).map(([format, suffix]) => [
      `Export as ${format}`,
      "download",
      () => download(page, noun(), { [noun()]: chat.id, suffix }),
    ]);

  return (/** @type {Row} */ chat, isDeleted = false) => {
    const row = widget.clone("chat");
    const [opener, options] = [find(".open", row), find(".options", row)];
    const name = chat.title || (noun() === "chat" ? "New chat" : "Untitled");
    row.dataset.id = String(chat.id);
    find(".title", row).textContent = opener.title = name;
    find(".detail", row).textContent = chat.excerpt || chat.character;
    find(".detail", row).classList.toggle("excerpt", Boolean(chat.excerpt));
    opener.onclick = () => (isDeleted ? restore(chat) : open(chat));
    Object.assign(options, { ariaLabel: `Options for ${name}`, hidden: isDeleted });
    options.onclick = () =>
      page.openMenu(options, [
        ["Rename", "edit", () => rename(chat, row)],
        [chat.pinned ? "Unpin" : "Pin", "pin", () => mark(chat, { pinned: !chat.pinned })],
        ...exports(chat),
        ["Delete", "trash", () => remove(chat)],
      ]);
    return row;
  };
}
