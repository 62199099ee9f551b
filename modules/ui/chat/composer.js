/** @import { Widget } from "../shared/widget.js" */
/** @import { Attachment, ChatFrame, Sent } from "./types.d.ts" */
import { listen, make, withIcon } from "../shared/dom.js";
import { counted } from "../shared/drawing.js";
import { upload } from "../transfers.js";
import { Drafts } from "./drafts.js";
import { fileChip } from "./transcript.js";

/** The message that is being written. Each chat has its own, which the browser keeps until the server has stored it. */
export class Composer {
  /** @type {Attachment[]} */
  attachments = [];
  /** @type {Sent | null} */
  sent = null;
  /** @type {number | null} */
  #chat = null;
  /** How many files are still uploading, by chat. @type {Map<number | null, number>} */
  #uploads = new Map();
  #drafts;
  #openingRow;
  #chips;

  /** @param {Widget<unknown>} widget */
  constructor({ page, find }) {
    this.box = find("textarea.message");
    this.opening = find(".opening input");
    this.#openingRow = find(".opening");
    this.#chips = find(".composer .files");
    this.#drafts = new Drafts(page.folder);
    for (const field of [this.box, this.opening]) listen(field, "input", () => this.#storeDraft());
  }

  get question() {
    return { text: this.box.value, attachments: this.attachments, opening: this.opening.value };
  }

  get uploading() {
    return this.#uploads.get(this.#chat) ?? 0;
  }

  get isEmpty() {
    return !this.box.value && !this.attachments.length;
  }

  get hasOpening() {
    return !this.#openingRow.hidden;
  }

  /** The id of the request that took this very text and these files, if it is still unconfirmed. */
  get sentAs() {
    const { sent } = this;
    return sent?.text === this.box.value && sent.files === this.attachments.length ? sent.request_id : undefined;
  }

  /** Show a chat's draft. What was typed before the first chat had opened stays in the box. @param {number} chat */
  switchTo(chat) {
    const draft = this.#drafts.load(chat);
    const early = this.#chat === null ? this.question : { text: "", attachments: [] };
    this.#chat = chat;
    this.sent = draft.sent;
    this.opening.value = draft.opening;
    this.#openingRow.hidden = !draft.opening;
    this.box.value = [draft.text, early.text].filter(Boolean).join("\n\n");
    this.#setAttachments([...draft.attachments, ...early.attachments]);
  }

  /** @param {Sent} sent */
  markSent(sent) {
    this.sent = sent;
    this.#storeDraft();
  }

  /**
   * Apply what a frame says of the sent draft: its text leaves the box only once it is stored.
   * @param {ChatFrame} frame
   */
  settle(frame) {
    if (!this.sent || ![frame.request_id, frame.stored].includes(this.sent.request_id)) return;
    const { isSuggestion, text = "", files } = this.sent;
    const isStored = !isSuggestion && (frame.stored === this.sent.request_id || frame.accepted);
    if (isSuggestion) this.box.value = frame.suggestion ?? this.box.value;
    else if (isStored && this.box.value.startsWith(text)) this.box.value = this.box.value.slice(text.length);
    if (isStored || !frame.busy) this.sent = null;
    this.#setAttachments(isStored ? this.attachments.slice(files) : this.attachments);
  }

  /** @param {string} text */
  append(text) {
    this.box.value = [this.box.value, text].filter(Boolean).join("\n\n");
    this.#storeDraft();
  }

  /** Upload files into the draft of the chat that is open now. Returns the errors. @param {File[]} files */
  async attach(files) {
    const chat = this.#chat;
    const errors = [];
    this.#uploads.set(chat, this.uploading + files.length);
    this.#setAttachments(this.attachments);
    for (const file of files) {
      const result = await upload("attachment", file);
      const added = result.error ? [] : [result];
      this.#uploads.set(chat, (this.#uploads.get(chat) ?? 0) - 1);
      if (result.error) errors.push(result.error);
      if (chat === null || chat === this.#chat) this.#setAttachments([...this.attachments, ...added]);
      else this.#drafts.attach(chat, added);
    }
    return errors;
  }

  toggleOpening() {
    this.#openingRow.hidden = this.hasOpening;
    this.opening.value = "";
    this.#storeDraft();
    (this.hasOpening ? this.opening : this.box).focus();
  }

  /** Store the draft, and fit the box's height to it. */
  #storeDraft() {
    this.box.style.height = "";
    if (this.box.value) this.box.style.height = `${this.box.scrollHeight}px`;
    if (this.#chat !== null) this.#drafts.store(this.#chat, { ...this.question, sent: this.sent });
  }

  /** @param {Attachment[]} files */
  #setAttachments(files) {
    this.attachments = files;
    const chips = files.map((file) => {
      const remove = make("button", { className: "icon", ariaLabel: `Remove ${file.name}` });
      remove.onclick = () => {
        this.#setAttachments(this.attachments.filter((other) => other !== file));
        this.box.dispatchEvent(new Event("input", { bubbles: true })); // an error about the draft goes, as after typing
        this.box.focus();
      };
      return fileChip(file.name, withIcon("close", remove));
    });
    const pending = this.uploading ? [fileChip(`Reading ${counted(this.uploading, "file")}…`)] : [];
    this.#chips.replaceChildren(...chips, ...pending);
    this.#storeDraft();
  }
}
