/** @import { Widget } from "../shared/widget.js" */
/** @import { Character, ChatFrame, Message, MessageText } from "./types.d.ts" */
import {
  childrenOf,
  distanceToBottom,
  find,
  keepingBottom,
  listen,
  make,
  say,
  scrollToBottom,
  withIcon,
} from "../shared/dom.js";
import { dotted, drawAvatar, drawHtml, drawVersions } from "../shared/drawing.js";
import { readingLabel } from "../shared/following.js";

/** @typedef {Message & {picture: string | null, live?: boolean}} DrawnMessage */

/** @param {string} name @param {HTMLElement[]} buttons */
export const fileChip = (name, ...buttons) =>
  withIcon("file", make("li", { title: name }, make("span", {}, name), ...buttons));

/**
 * The reasoning is unfolded for as long as there is no answer.
 * @param {HTMLElement} article @param {MessageText} text
 */
function drawText(article, { html, thinking, tokens }) {
  const details = find("details.thinking", article);
  const isAlone = Boolean(thinking && !html);
  if (details.classList.contains("alone") !== isAlone) details.open = details.classList.toggle("alone", isAlone);
  details.hidden = !thinking;
  drawHtml(find(".rich", details), thinking);
  drawHtml(find(".body", article), html);
  find(".tokens", article).hidden = !article.classList.toggle("loomed", typeof tokens === "string");
  drawHtml(find(".tokens", article), tokens ?? "");
}

/** @param {HTMLElement} article @param {DrawnMessage} message */
function drawMessage(article, message) {
  const part = (/** @type {string} */ selector) => find(selector, article);
  drawText(article, message);
  article.classList.add(message.role);
  article.classList.toggle("live", Boolean(message.live));
  article.classList.toggle("muted", message.hidden);
  drawAvatar(part(".avatar"), message.speaker, message.picture);
  part(".speaker").textContent = message.speaker;
  part("header").title = dotted([new Date(message.created * 1000).toLocaleString(), message.model]);
  part(".files").replaceChildren(...message.attachments.map((name) => fileChip(name)));
  part(".ending").textContent = message.ending;
  say(part(".problem"), message.error);
  drawVersions(part(".versions"), message.versions, message.id);
  part("[data-do=tokens]").hidden = !message.is_generated;
  part("[data-do=tokens]").ariaPressed = String(typeof message.tokens === "string");
}

/** Draws a chat's messages. */
export class Transcript {
  /** @type {Character | null} */
  character = null;
  /** @type {WeakMap<Element, DrawnMessage>} */
  #messages = new WeakMap();
  #widget;

  /** @param {Widget<unknown>} widget */
  constructor(widget) {
    this.#widget = widget;
    this.scroller = widget.find(".transcript");
    this.list = widget.find(".messages");
    listen(this.scroller, "scroll", () => {
      widget.find(".latest").hidden = widget.find(".later").hidden && distanceToBottom(this.scroller) < 300;
    });
  }

  /** The last message that is drawn, which need not be the chat's last. */
  get lastMessage() {
    return this.messageOf(this.list.lastElementChild);
  }

  /** @param {Element | null} article */
  messageOf(article) {
    return article ? this.#messages.get(article) : undefined;
  }

  /** @param {number | null} [id] */
  articleOf(id) {
    return childrenOf(this.list).find((article) => this.messageOf(article)?.id === id);
  }

  toBottom() {
    scrollToBottom(this.scroller);
  }

  /** Scroll to a message and flash it. @param {number} id */
  highlight(id) {
    const article = this.articleOf(id);
    article?.scrollIntoView({ block: "center" });
    article?.animate({ backgroundColor: ["var(--tint)", "transparent"] }, 2500);
  }

  /** @param {Character} character */
  drawCharacter(character) {
    const { find } = this.#widget;
    this.character = character;
    drawAvatar(find(".empty .avatar"), character.name, character.picture);
    find(".empty h2").textContent = character.name;
    say(find(".warning"), character.warnings.join("\n"));
  }

  /** Draw a frame, keeping the reader's place. @param {ChatFrame} frame @param {boolean} isAtChatEnd */
  draw(frame, isAtChatEnd) {
    const { scroller } = this;
    const [oldest, below] = [this.list.firstElementChild, scroller.scrollHeight - scroller.scrollTop];
    const redraw = () => {
      if (frame.messages) return this.#drawMessages(frame.messages, frame);
      const live = this.articleOf(frame.live);
      if (live && frame.growing) drawText(live, frame.growing);
    };
    this.list.style.setProperty("--reading", JSON.stringify(readingLabel(frame)));
    if (isAtChatEnd) keepingBottom(scroller, redraw);
    else redraw();
    if (oldest?.previousElementSibling) scroller.scrollTop = scroller.scrollHeight - below;
  }

  /** @param {Message[]} messages @param {ChatFrame} frame */
  #drawMessages(messages, { live, growing, more, end }) {
    const { list, character } = this;
    const { find, clone } = this.#widget;
    const articles = new Map(childrenOf(list).map((article) => [this.messageOf(article)?.id, article]));
    /** @type {Set<unknown>} */
    const wanted = new Set(messages.map((message) => message.id));
    for (const [id, article] of articles) if (!wanted.has(id)) article.remove();
    messages.forEach((message, index) => {
      const article = articles.get(message.id) ?? clone("article");
      const picture =
        character && [character.name, character.file].includes(message.speaker) ? character.picture : null;
      const drawn = { ...message, picture, ...(message.id === live && { ...growing, live: true }) };
      if (JSON.stringify(this.messageOf(article)) !== JSON.stringify(drawn)) drawMessage(article, drawn);
      this.#messages.set(article, drawn);
      if (list.children[index] !== article) list.insertBefore(article, list.children[index] ?? null);
    });
    find(".earlier").hidden = !more;
    find(".later").hidden = !list.classList.toggle("partial", Boolean(end));
    find(".empty").hidden = messages.length > 0;
  }
}
