/** @import { Commands, DocumentKind, Events, Kind, MenuItem, MenuItems, Settings } from "./types.d.ts" */
import { selectTab } from "../gradio_adapter/layout.js";

/**
 * The state that widgets share, and the events by which they tell each other of changes. No widget holds another.
 * What is open is mirrored in the body's data attributes, for the style sheets.
 */
export class PageState {
  /** The settings as the sidebar shows them. @type {Settings} */
  settings = {};
  /** The chat that is open in the Chat tab. @type {number | null} */
  chat = null;
  /** The open document, while its tab is shown. @type {number | null} */
  document = null;
  /** The kind of that document, or else "chat". @type {Kind} */
  kind = "chat";
  #events = new EventTarget();
  /** @type {Set<string>} */
  #busyTabs = new Set();
  /** @type {{[T in keyof Commands]?: (command: Commands[T]) => unknown}} */
  #commandHandlers = {};
  /** @type {Partial<Commands>} */
  #pendingCommands = {};

  /** @param {string} folder The id of the server's data folder. */
  constructor(folder) {
    this.folder = folder;
  }

  /** The chat or document that is shown. */
  get conversation() {
    return this.kind === "chat" ? this.chat : this.document;
  }

  /** Whether any tab is following a reply. */
  get isBusy() {
    return this.#busyTabs.size > 0;
  }

  /** @template {keyof Events} N @param {N | N[]} names @param {(detail: Events[N]) => unknown} handle */
  on(names, handle) {
    for (const name of Array.isArray(names) ? names : [names]) {
      this.#events.addEventListener(name, (event) => handle(/** @type {CustomEvent} */ (event).detail));
    }
  }

  /** @template {keyof Events} N @param {N} name @param {Events[N]} [detail] */
  emit(name, detail) {
    this.#events.dispatchEvent(new CustomEvent(name, { detail }));
  }

  /** @param {Settings} values */
  changeSettings(values) {
    this.settings = { ...this.settings, ...values };
    this.emit("settings", Object.keys(values));
  }

  /** @param {number} chat */
  setChat(chat) {
    this.chat = chat;
    document.body.dataset.chat = String(chat);
    this.emit("conversation");
  }

  /** @param {DocumentKind} kind @param {number | null} id */
  showDocument(kind, id) {
    if (kind === this.kind && id === this.document) return;
    [this.kind, this.document] = [kind, id];
    Object.assign(document.body.dataset, { kind, document: id ?? "" });
    this.emit("conversation");
  }

  /** @param {DocumentKind} kind */
  hideDocument(kind) {
    if (kind !== this.kind) return;
    [this.kind, this.document] = ["chat", null];
    delete document.body.dataset.kind;
    delete document.body.dataset.document;
    this.emit("conversation");
  }

  /** @param {string} tab @param {boolean} isBusy */
  setBusy(tab, isBusy) {
    if (isBusy) this.#busyTabs.add(tab);
    else this.#busyTabs.delete(tab);
    this.emit("busy");
  }

  /** Wait for the saves that other widgets have under way. @param {"saving-options" | "saving-settings"} name */
  waitFor(name) {
    /** @type {Promise<unknown>[]} */
    const saves = [];
    this.emit(name, saves);
    return Promise.all(saves);
  }

  /** Store every option and apply every preset, as must precede a prompt. Returns whether the server answered. */
  async saveOptions() {
    return !(await this.waitFor("saving-options")).includes(false);
  }

  /** @param {string} text @param {() => unknown} [undo] */
  notify(text, undo) {
    this.emit("notice", { text, undo });
  }

  /** @param {HTMLElement} anchor @param {MenuItems} items */
  openMenu(anchor, items) {
    this.emit("menu", { anchor, items: items.filter((item) => Array.isArray(item)) });
  }

  /**
   * Show a tab, and give its widget a command. The command may have to wait: a widget starts when it is first shown.
   * @template {keyof Commands} T @param {T} tab @param {Commands[T]} [command]
   */
  openTab(tab, command) {
    selectTab(tab);
    const handle = this.#commandHandlers[tab];
    if (handle && command) handle(command);
    else this.#pendingCommands[tab] = command;
  }

  /**
   * Handle a tab's commands from now on. Runs the one that is waiting, or else `otherwise`.
   * @template {keyof Commands} T
   * @param {T} tab @param {(command: Commands[T]) => unknown} handle @param {() => unknown} otherwise
   */
  onCommand(tab, handle, otherwise) {
    Object.assign(this.#commandHandlers, { [tab]: handle });
    const pending = this.#pendingCommands[tab];
    delete this.#pendingCommands[tab];
    if (pending) handle(pending);
    else otherwise();
  }
}
