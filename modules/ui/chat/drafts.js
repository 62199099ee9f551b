// Unsent messages, kept in localStorage. Each browser tab writes only its own keys.
/** @import { Draft } from "./types.d.ts" */
import { loadLocally, storeLocally, withRequestId } from "../shared/local_storage.js";
import { newRequestId } from "../shared/widget.js";

/** @typedef {{folder: string, chat: number, tab: string | null}} Owner */

/** @param {Owner} owner */
export const draftKey = ({ folder, chat, tab }) => `tokenloom.draft.${folder}.${chat}.${tab}`;

/**
 * Choose which of a chat's stored drafts to show: the one of the given tab, or else the newest. Returns its key.
 * @param {string[]} keys @param {(key: string) => number} timeOf @param {Owner} preferred
 * @returns {string | undefined}
 */
export function chooseDraft(keys, timeOf, preferred) {
  if (keys.includes(draftKey(preferred))) return draftKey(preferred);
  const [prefix, keyWithoutFolder] = [draftKey({ ...preferred, tab: "" }), `tokenloom.draft.${preferred.chat}`];
  const candidates = keys.filter((key) => key.startsWith(prefix) || key === keyWithoutFolder);
  return candidates.sort((first, second) => timeOf(second) - timeOf(first))[0];
}

/** @param {Draft} draft */
const isBlank = (draft) => !draft.text && !draft.opening && !draft.attachments.length && !draft.sent;

/** @param {Draft} draft */
const contentOf = ({ text, opening, attachments, sent }) =>
  JSON.stringify([text, opening, attachments.map((file) => file.name), sent?.request_id]);

/** @param {string} key */
const storedDraft = (key) => /** @type {Partial<Draft> & {time?: number}} */ (loadLocally(key) ?? {});

export class Drafts {
  #tab = newRequestId();
  /** This tab's id before it was reloaded. */
  #earlierTab = sessionStorage.getItem("tokenloom.tab");
  /** By chat. These also hold the files that localStorage has no room for. @type {Map<number, Draft>} */
  #drafts = new Map();
  /**
   * By chat: a draft that came from another key, and is unchanged since.
   * @type {Map<number, {key: string, json: string, isReturned: boolean}>}
   */
  #borrowed = new Map();
  #folder;

  /** @param {string} folder */
  constructor(folder) {
    this.#folder = folder;
    sessionStorage.setItem("tokenloom.tab", this.#tab);
    // A tab that is still open stores its draft again when another takes it over. That other one then drops its copy,
    // which would come back as unsent after the first had sent it.
    window.addEventListener("storage", ({ key, newValue }) => {
      for (const [chat, draft] of this.#drafts) {
        const borrowed = this.#borrowed.get(chat);
        if (borrowed && key === borrowed.key && newValue !== null) borrowed.isReturned = true;
        else if (key !== this.#key(chat) || newValue !== null) continue;
        this.store(chat, draft);
      }
    });
  }

  /** @param {number} chat @param {Draft} draft */
  store(chat, draft) {
    this.#drafts.set(chat, draft);
    if (this.#borrowed.get(chat)?.json !== contentOf(draft)) this.#borrowed.delete(chat);
    if (isBlank(draft) || this.#borrowed.get(chat)?.isReturned) return localStorage.removeItem(this.#key(chat));
    const dated = { ...draft, time: Date.now() };
    if (storeLocally(this.#key(chat), dated)) return;
    storeLocally(this.#key(chat), { ...dated, attachments: [], sent: draft.sent && { ...draft.sent, files: 0 } });
  }

  /** Return a chat's draft. If this tab has none, it takes over another tab's. @param {number} chat */
  load(chat) {
    const own = this.#drafts.get(chat);
    if (own && !isBlank(own)) return own;
    const preferred = { folder: this.#folder, chat, tab: this.#earlierTab };
    const key = chooseDraft(Object.keys(localStorage), (each) => storedDraft(each).time ?? 0, preferred);
    const { text = "", opening = "", attachments = [], sent = null } = key ? storedDraft(key) : {};
    const draft = { text, opening, attachments, sent: sent && withRequestId(sent) };
    if (key) this.#borrowed.set(chat, { key, json: contentOf(draft), isReturned: false });
    this.store(chat, draft);
    if (key && key !== this.#key(chat)) localStorage.removeItem(key);
    return draft;
  }

  /**
   * Add files to the draft of a chat that was open earlier.
   * @param {number} chat @param {Draft["attachments"]} files
   */
  attach(chat, files) {
    const draft = this.#drafts.get(chat) ?? this.load(chat);
    this.store(chat, { ...draft, attachments: [...draft.attachments, ...files] });
  }

  /** @param {number} chat */
  #key(chat) {
    return draftKey({ folder: this.#folder, chat, tab: this.#tab });
  }
}
