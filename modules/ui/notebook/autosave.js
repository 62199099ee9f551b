/** @import { OpenDocument } from "./document.js" */
import { confirmLeaving, listen } from "../shared/dom.js";
import { RETRY_MS } from "../shared/scheduling.js";

const PAUSE_MS = 600;
const LONGEST_WAIT_MS = 2500;

/** Decides when typing is saved: after a pause, every few seconds without one, and when the user leaves. */
export class Autosave {
  #timer = 0;
  /** When the oldest typing that is not yet in the outbox began. @type {number | null} */
  typedSince = null;
  #doc;

  /** @param {OpenDocument} doc */
  constructor(doc) {
    this.#doc = doc;
    listen(doc.box.area, "input", () => {
      this.typedSince ??= Date.now();
      this.schedule(Math.min(PAUSE_MS, this.typedSince + LONGEST_WAIT_MS - Date.now()));
    });
    listen(doc.box.area, "blur", () => doc.isSaved || doc.save());
    window.addEventListener("pagehide", () => doc.queueTyping());
    confirmLeaving(() => {
      doc.queueTyping();
      if (doc.outbox.edits.length) doc.save();
      return doc.outbox.isAtRisk;
    });
  }

  /** @param {number} delay */
  schedule(delay) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(async () => {
      if (this.#doc.box.isComposing) this.schedule(PAUSE_MS);
      else if (!(await this.#doc.save())) this.schedule(RETRY_MS);
    }, delay);
  }
}
