/** @import { Widget } from "./widget.js" */
import { isInSidebarControl } from "../gradio_adapter/layout.js";
import { copy } from "../transfers.js";
import { find, listen, say } from "./dom.js";

/** The `.mode` section of the Chat, Notebook or Default tab: its busy state, its error line and its shortcuts. */
export class Mode {
  isBusy = false;
  #widget;
  #problem;

  /** @param {Widget<unknown>} widget */
  constructor(widget) {
    this.#widget = widget;
    this.root = widget.find(".mode");
    this.#problem = widget.find(".mode > .problem");
    // An error goes when something that may have caused it changes. One about the connection stays.
    const clearProblem = () => /^Not saved|^The server/.test(this.problem) || this.showProblem(null);
    widget.page.on(["settings", "options", "model"], clearProblem);
    listen(this.root, "input", clearProblem);
    listen(this.root, "click", ({ target }) => {
      const code = target.matches(".copy-code") && target.closest("figure");
      if (code) copy(widget.page, find("pre", code).textContent);
    });
  }

  get isShown() {
    return Boolean(this.root.offsetParent);
  }

  get problem() {
    return this.#problem.textContent;
  }

  /** @param {string | null} [message] */
  showProblem(message) {
    say(this.#problem, message);
  }

  /** @param {boolean} isBusy */
  setBusy(isBusy) {
    if (this.isBusy === isBusy) return;
    this.isBusy = this.root.classList.toggle("busy", isBusy);
    this.#widget.page.setBusy(this.#widget.id, isBusy);
  }

  /** @param {boolean} isDeleted */
  drawDeleted(isDeleted) {
    const note = this.#widget.find(".mode > .deleted");
    if (note.hidden === isDeleted) this.#widget.page.emit("chats");
    note.hidden = !isDeleted;
  }

  /**
   * Handle keys while this tab is shown. Keys that are typed in another editor belong to that one, except for Esc.
   * @param {(event: KeyboardEvent) => boolean} handle Returns whether the key was a shortcut.
   */
  onShortcut(handle) {
    listen(document, "keydown", (event) => {
      const { target } = event;
      const isEditor = target.isContentEditable || target.matches("textarea, input:not([type=checkbox], [type=range])");
      const isOtherEditor =
        isEditor && event.key !== "Escape" && (!this.root.contains(target) || target.closest("form"));
      const isElsewhere = isOtherEditor || target.closest("dialog, [popover]") || isInSidebarControl(target);
      if (!this.isShown || event.isComposing || event.defaultPrevented || isElsewhere) return;
      if (handle(event)) event.preventDefault();
    });
  }
}
