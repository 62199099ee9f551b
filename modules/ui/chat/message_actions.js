// The buttons and the menu under each message.
/** @import { PageState } from "../shared/page_state.js" */
/** @import { Chat } from "./chat.js" */
import { findOptional, listen } from "../shared/dom.js";
import { copy } from "../transfers.js";
import { STILL_WRITING } from "./chat.js";

/** @param {PageState} page @param {Chat} chat @param {(message: number) => unknown} showReceipt */
export function handleMessageActions(page, chat, showReceipt) {
  const { composer, editor, transcript } = chat;

  /** @param {number} message */
  async function remove(message) {
    const home = chat.id;
    if (!home || (await chat.change("delete", message)).error) return;
    composer.box.focus();
    page.notify("Message deleted.", async () => {
      if (chat.id !== home) await chat.open({ chat: home });
      chat.change("restore", message);
    });
  }

  /**
   * The pressed arrow goes with its message, so the focus moves to the new message's.
   * @param {HTMLButtonElement} arrow
   */
  async function showVersion(arrow) {
    const message = Number(arrow.value);
    if (!editor.tryClose() || (await chat.change("version", message)).error) return;
    const article = transcript.articleOf(message);
    if (!article) return;
    const sameArrow = findOptional(`[data-step="${arrow.dataset.step}"]:enabled`, article);
    (sameArrow ?? findOptional("[data-step]:enabled", article))?.focus();
  }

  listen(transcript.list, "click", ({ target }) => {
    const needsIdle = target.matches("[data-step], [data-do]:not([data-do=copy])");
    if (chat.mode.isBusy && needsIdle) return page.notify(STILL_WRITING);
    if (target instanceof HTMLButtonElement && target.dataset.step) return showVersion(target);
    const [action, article] = [target.dataset.do, target.closest("article")];
    const message = transcript.messageOf(article);
    if (!action || !article || !message) return;
    const { id, hidden } = message;
    if (action === "copy") copy(page, message.answer || message.text);
    else if (action === "edit") editor.open(article);
    else if (action === "tokens") chat.toggleTokens(message.parent);
    else if (action === "more") {
      page.openMenu(target, [
        message.is_generated && ["Receipt", "receipt", () => showReceipt(id)],
        ["Trim unfinished sentence", "cut", () => chat.change("trim", id)],
        ["Insert a message below", "plus", () => editor.open(article, true)],
        [
          hidden ? "Show to the model" : "Hide from the model",
          "eye",
          () => chat.change("hide", id, { hidden: !hidden }),
        ],
        ["Delete", "trash", () => remove(id)],
      ]);
    } else if (chat.ask(action, { message: id })) composer.box.focus();
  });
}
