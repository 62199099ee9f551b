/** @import { Widget } from "../shared/widget.js" */
/** @import { Chat } from "./chat.js" */
/** @import { Message } from "./types.d.ts" */
import { confirmLeaving, find } from "../shared/dom.js";

/** The form under a message, which edits it or inserts one after it. At most one is open. */
export class MessageEditor {
  /** @type {{form: HTMLElement, area: HTMLTextAreaElement} | null} */
  #open = null;
  #widget;
  #chat;

  /** @param {Widget<unknown>} widget @param {Chat} chat */
  constructor(widget, chat) {
    this.#widget = widget;
    this.#chat = chat;
    confirmLeaving(() => this.#changedText !== null);
  }

  get isOpen() {
    return this.#open !== null;
  }

  get #changedText() {
    const area = this.#open?.area;
    return area && area.value !== area.defaultValue ? area.value : null;
  }

  /** @param {HTMLElement} article */
  open(article, isNew = false) {
    const { mode, transcript } = this.#chat;
    const message = transcript.messageOf(article);
    if (!message || !transcript.character || mode.isBusy || !this.tryClose()) return;
    const form = this.#widget.clone("rewrite");
    const [area, speaker] = [find("textarea", form), find("select", form)];
    Object.assign(area, { defaultValue: isNew ? "" : message.text, ariaLabel: isNew ? "New message" : "Edit message" });
    [speaker.options[0].text, speaker.options[1].text] = [transcript.character.user, transcript.character.name];
    Object.assign(speaker, { hidden: !isNew, value: message.role === "user" ? "assistant" : "user" });
    if (isNew || message.role !== "user") {
      find(".resend", form).remove();
      find(".save", form).className = "save primary";
    }
    form.onsubmit = (event) => {
      event.preventDefault();
      if (mode.isBusy) return;
      if (event.submitter?.matches(".resend")) this.#resend(message, area.value);
      else this.#save(isNew ? "insert" : "edit", message, { text: area.value, role: speaker.value });
    };
    form.onkeydown = (event) => {
      if (event.key === "Escape") this.tryClose();
      else if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) find(".primary", form).click();
      else return;
      event.preventDefault();
    };
    find(".cancel", form).onclick = () => this.#close();
    article.classList.toggle("editing", !isNew);
    article.append(form);
    this.#open = { form, area };
    area.focus();
    area.setSelectionRange(area.value.length, area.value.length);
    form.scrollIntoView({ block: "nearest" });
  }

  /** Close the form, unless the user would rather keep its changes. Returns whether it is closed. */
  tryClose() {
    if (this.#changedText !== null && !confirm("Discard your changes to this message?")) return false;
    if (this.#open) this.#close();
    return true;
  }

  /**
   * Close a form whose message is gone. A changed text that was not stored goes to the composer.
   * @param {Message[]} messages
   */
  closeIfDetached(messages) {
    if (!this.#open || this.#open.form.isConnected) return;
    const text = this.#changedText;
    this.#close();
    if (text !== null && !messages.some((message) => message.text === text)) this.#chat.composer.append(text);
  }

  /** A changed text stays in the form until its message is replaced. @param {Message} message @param {string} text */
  #resend(message, text) {
    if (this.#chat.ask("resend", { message: message.id, text }) && text === message.text) this.#close();
  }

  /** @param {string} action @param {Message} message @param {{text: string, role: string}} values */
  async #save(action, message, values) {
    const { error } = await this.#chat.change(action, message.id, values);
    if (!error) this.#close();
  }

  #close() {
    this.#open?.form.parentElement?.classList.remove("editing");
    this.#open?.form.remove();
    this.#open = null;
    this.#chat.composer.box.focus();
  }
}
