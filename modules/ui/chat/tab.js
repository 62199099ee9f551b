// The Chat tab: connects its controls, its shortcuts and the page's events to the open chat.
/** @import { ChatCommand } from "../shared/types.d.ts" */
/** @import { Widget } from "../shared/widget.js" */
/** @import { ChatServer } from "./types.d.ts" */
import { alternativesPopover } from "../loom/alternatives.js";
import { receiptDialog } from "../loom/receipt.js";
import { focusUnlessTouch, listen, onVisible } from "../shared/dom.js";
import { download, onFiles } from "../transfers.js";
import { Chat } from "./chat.js";
import { handleMessageActions } from "./message_actions.js";
import { startPreview } from "./preview.js";

/** @param {Widget<ChatServer>} widget */
export function start(widget) {
  const { page } = widget;
  const chat = new Chat(widget);
  const showReceipt = receiptDialog(widget, chat);
  alternativesPopover(widget, chat, showReceipt);
  handleMessageActions(page, chat, showReceipt);
  handleComposer(widget, chat);
  handleShortcuts(widget, chat);
  handleScrolling(widget, chat);
  startPreview(widget, chat);
  widget.onSingleClick(".browse", () => page.openTab("library", { kind: "character" }));
  page.on(["options", "files"], () => chat.refresh());
  listen(window, "focus", () => chat.refresh());
  const openAndFocus = (/** @type {ChatCommand} */ command) =>
    chat.open(command).then(() => focusUnlessTouch(chat.composer.box));
  page.onCommand("chat", openAndFocus, () => chat.open({}));
}

/**
 * Return a function that has the model prefill the character, the history and the files while the user still types.
 * @param {Widget<ChatServer>} widget @param {Chat} chat
 */
function prefiller({ page, server }, chat) {
  const { composer, transcript } = chat;
  let prefilled = "";
  page.on(["model", "options", "files"], () => (prefilled = ""));
  return () => {
    const state = [chat.id, transcript.lastMessage?.id, ...composer.attachments.map((file) => file.name)].join();
    if (chat.mode.isBusy || chat.id === null || state === prefilled || composer.isEmpty) return;
    prefilled = state;
    server.read_ahead({ chat: chat.id, ...composer.question, settings: page.settings });
  };
}

/** @param {Widget<ChatServer>} widget @param {Chat} chat */
function handleComposer(widget, chat) {
  const { page, find, onSingleClick } = widget;
  const { composer, mode } = chat;
  const prefill = prefiller(widget, chat);

  /** @param {File[]} files */
  async function attach(files) {
    mode.showProblem((await composer.attach(files)).join(" "));
    composer.box.focus();
    prefill();
  }

  listen(composer.box, "input", prefill);
  listen(composer.box, "paste", ({ clipboardData: pasted }) => {
    if (pasted?.files.length && !pasted.types.includes("text/plain")) attach([...pasted.files]);
  });
  onFiles(find(".attach"), mode.root, attach);
  onSingleClick(".send", () => {
    chat.send();
    composer.box.focus();
  });
  onSingleClick(".stop", () => {
    chat.follower.stopReply();
    composer.box.focus();
  });
  onSingleClick(".extras", () => {
    const canContinue = !mode.isBusy && chat.lastMessage?.role === "assistant";
    page.openMenu(find(".extras"), [
      !mode.isBusy && ["Impersonate: write my message", "person", () => chat.impersonate()],
      canContinue && ["Continue the last reply", "onward", () => chat.ask("continue")],
      [composer.hasOpening ? "Let replies start freely" : "Start reply with…", "edit", () => composer.toggleOpening()],
      ["Export as Markdown", "download", () => download(page, "chat", { chat: chat.id, suffix: ".md" })],
      ["Export as JSON", "download", () => download(page, "chat", { chat: chat.id, suffix: ".json" })],
    ]);
  });
}

/** @param {Widget<unknown>} widget @param {Chat} chat */
function handleShortcuts({ findAll }, chat) {
  const { box, opening } = chat.composer;
  chat.mode.onShortcut(({ key, target, shiftKey, ctrlKey, metaKey, altKey }) => {
    const lastOwn = key === "ArrowUp" && target === box && !box.value && findAll("article.user").at(-1);
    if (key === "Escape" && chat.mode.isBusy) chat.follower.stopReply();
    else if (lastOwn) chat.editor.open(lastOwn);
    else if (key !== "Enter" || shiftKey) return false;
    else if (ctrlKey || metaKey) chat.ask("regenerate");
    else if (altKey) chat.ask("continue");
    else if (target === box || target === opening) chat.send();
    else return false;
    return true;
  });
}

/** @param {Widget<unknown>} widget @param {Chat} chat */
function handleScrolling({ find, onClick }, chat) {
  const { mode, transcript } = chat;
  // More messages load as the reader nears either end of those that are drawn.
  for (const side of /** @type {const} */ (["earlier", "later"])) {
    onVisible(find(`.${side}`), () => chat.showMore(side), { root: transcript.scroller, rootMargin: "400px 0px" });
    onClick(`.${side}`, () => chat.showMore(side));
  }
  onClick(".latest", () => chat.showLatest());
  // A hidden tab has no height, so it can scroll to its newest message only once it is shown.
  let wasShown = true;
  new ResizeObserver(() => {
    if (mode.isShown && !wasShown) transcript.toBottom();
    wasShown = mode.isShown;
  }).observe(mode.root);
}
