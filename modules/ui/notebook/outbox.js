/** @import { Edit, QueuedEdit } from "./types.d.ts" */
import { loadLocally, storeLocally, withRequestId } from "../shared/local_storage.js";
import { newRequestId } from "../shared/widget.js";

/** The edits that the server has yet to store. A copy in localStorage outlives the browser tab. */
export class Outbox {
  /** @type {QueuedEdit[]} */
  edits;
  #key;

  /**
   * Take over the edits that other tabs left unsent. A tab that is still open may send them too: each counts once.
   * @param {string} folder @param {string} kind
   */
  constructor(folder, kind) {
    const [prefix, prefixWithoutFolder] = [`tokenloom.edits.${folder}.${kind}.`, `tokenloom.edits.${kind}.`];
    const keys = Object.keys(localStorage).filter(
      (key) => key.startsWith(prefix) || key.startsWith(prefixWithoutFolder),
    );
    this.#key = `${prefix}${Date.now()}.${newRequestId()}`;
    this.edits = keys.sort().flatMap((key) => /** @type {QueuedEdit[]} */ (loadLocally(key) ?? []).map(withRequestId));
    for (const key of keys) localStorage.removeItem(key);
    this.#store();
    // Store them again when another tab takes them over, since it may close before it has sent them.
    window.addEventListener("storage", ({ key }) => key === this.#key && this.#store());
  }

  /** Whether closing the tab would lose edits, because localStorage had no room for them. */
  get isAtRisk() {
    return this.edits.length > 0 && !localStorage.getItem(this.#key);
  }

  /** @param {Edit[]} edits @param {number | null} document */
  add(edits, document) {
    this.edits = [...this.edits, ...edits.map((edit) => ({ ...edit, request_id: newRequestId(), document }))];
    this.#store();
  }

  /** Drop the oldest edits, which the server has stored. @param {number} count */
  acknowledge(count) {
    this.edits = this.edits.slice(count);
    this.#store();
  }

  #store() {
    if (this.edits.length) storeLocally(this.#key, this.edits);
    else localStorage.removeItem(this.#key);
  }
}
