/** @import { Branch } from "../loom/types.d.ts" */
/** @import { DocumentCommand } from "../shared/types.d.ts" */
/** @import { Widget } from "../shared/widget.js" */
/** @import { DocumentFrame, DocumentServer, FrameOrError, Shape } from "./types.d.ts" */
import { keepingBottom, listen, scrollToBottom } from "../shared/dom.js";
import { ReplyFollower } from "../shared/following.js";
import { Mode } from "../shared/mode.js";
import { RETRY_MS, serialQueue } from "../shared/scheduling.js";
import { NO_ANSWER } from "../shared/widget.js";
import { Autosave } from "./autosave.js";
import { codePoints } from "./edits.js";
import { Outbox } from "./outbox.js";
import { TextBox } from "./text_box.js";

const NOT_SAVED_YET = "Not saved yet: the server does not answer. Your text is kept in this browser.";

/** The document that is open in a tab. It sends edits and intents one at a time, and keeps the text box up to date. */
export class OpenDocument {
  /** @type {number | null} */
  id = null;
  /** The newest frame. @type {DocumentFrame | null} */
  frame = null;
  /** The version of the text that the box has. @type {Shape | null} */
  shape = null;
  /** Whether the next text results from the user's own action, so that the caret goes to it. */
  #movesCaret = false;
  #isAsking = false;
  /** Whether the frame that is being drawn opens a document, and so replaces the text whatever the outbox holds. */
  #isOpening = false;
  #enqueue = serialQueue();
  #autosave;
  #widget;
  #onFrame;

  /**
   * @param {Widget<DocumentServer>} widget
   * @param {(frame: DocumentFrame, previous: DocumentFrame | null) => void} onFrame Draws all but the text box.
   */
  constructor(widget, onFrame) {
    this.#widget = widget;
    this.#onFrame = onFrame;
    /** @type {"notebook" | "default"} */
    this.kind = widget.id === "notebook" ? "notebook" : "default";
    this.mode = new Mode(widget);
    this.box = new TextBox(widget);
    this.outbox = new Outbox(widget.page.folder, this.kind);
    /** @type {ReplyFollower<FrameOrError>} */
    this.follower = new ReplyFollower(widget, this.mode, this);
    this.#autosave = new Autosave(this);
    listen(this.box.area, "input", () => (this.#movesCaret = false));
  }

  get isSaved() {
    return (this.#isOpening || !this.outbox.edits.length) && !this.box.isComposing && !this.box.hasTyping;
  }

  /** "raw", "markdown" or "tokens". */
  get view() {
    return String(this.mode.root.dataset.view);
  }

  /** The position to write at, or null for the end. */
  get cursor() {
    const at = this.box.area.selectionEnd;
    return this.kind === "notebook" && this.view === "raw" && at < this.box.text.length ? this.box.cursorAt(at) : null;
  }

  place() {
    return { document: this.id, shape: this.shape };
  }

  /** Open the given document, or a new one, or else the last. @param {DocumentCommand} command */
  open(command) {
    const { area } = this.box;
    return this.#enqueue(async () => {
      area.readOnly = true; // what is typed from now on would go to the wrong document
      if (this.id && !(await this.#save())) {
        area.readOnly = false;
        return;
      }
      this.follower.stopPolling();
      const frame = await this.#widget.server.open_document(command);
      this.mode.showProblem(frame.error);
      this.#isOpening = true;
      try {
        this.follower.receive(frame);
      } finally {
        this.#isOpening = false;
      }
      if (frame.error === NO_ANSWER && !this.id) {
        this.mode.showProblem("The server does not answer. Your document opens when it is back.");
      }
      if (this.outbox.edits.length && this.id) await this.#save();
      area.readOnly = !this.id;
      if (!this.id) setTimeout(() => this.id || this.open(command), RETRY_MS);
    });
  }

  refresh() {
    this.#enqueue(async () => {
      if (!this.id || this.mode.isBusy) return;
      const frame = await this.#widget.server.show(this.place());
      if (!frame.error && !this.mode.isBusy) this.follower.receive(frame);
    });
  }

  /** Save what was typed. Resolves to true if all of it is stored. */
  save() {
    return this.#enqueue(() => this.#save());
  }

  /** Move what was typed to the outbox. */
  queueTyping() {
    this.outbox.add(this.box.takeEdits(), this.id);
    this.#autosave.typedSince = null;
  }

  /** Request a reply. @param {string} action */
  async ask(action, more = {}) {
    const interrupts = action === "regenerate" || action === "branch";
    if (!this.id || this.#isAsking || (this.mode.isBusy && !interrupts)) return;
    this.#isAsking = true;
    await this.#enqueue(async () => {
      const { cursor } = this;
      if (!(await this.#save())) return;
      this.#movesCaret = true;
      this.follower.request({ action, ...this.place(), cursor, ...more });
      await this.follower.requesting;
    });
    this.#isAsking = false;
  }

  /** @param {Branch} branch */
  branchAt(branch) {
    this.ask("branch", branch);
  }

  /** Go to another version: by undo, redo, or its message. @param {string} action @param {number | null} [message] */
  walk(action, message) {
    this.#enqueue(async () => {
      if (!this.id || !(await this.#save())) return;
      // Saving the typing has closed the weave. Another of its continuations would come without that text.
      if (action === "pick" && !this.frame?.strands.some((each) => each.message === message)) {
        return this.#widget.page.notify("You have typed since, so this continuation stays.");
      }
      this.#movesCaret = true;
      const frame = await this.#widget.server.walk({ action, ...this.place(), message });
      this.mode.showProblem(frame.error);
      if (!frame.error || frame.error === NO_ANSWER) this.follower.receive(frame);
    });
  }

  /** @param {FrameOrError} frame */
  draw(frame) {
    if (frame.document === undefined) return;
    const { box } = this;
    const [previous, isOther] = [this.frame, frame.document !== this.id];
    this.id = frame.document;
    this.frame = frame;
    if (isOther) box.setCut(0);
    this.#drawText(frame);
    if (isOther) {
      box.area.setSelectionRange(box.text.length, box.text.length);
      scrollToBottom(box.paper);
    }
    this.#onFrame(frame, previous);
  }

  /** A frame's text replaces the box's only while nothing typed would be lost. @param {DocumentFrame} frame */
  #drawText({ pieces, growing, shape, live, reply, head }) {
    const { box } = this;
    if (!pieces || !this.isSaved) {
      if (growing !== undefined && !box.isComposing) keepingBottom(box.paper, () => box.growReply(live, growing));
      if (!pieces) this.shape = shape;
      return;
    }
    const changeEnd = keepingBottom(box.paper, () => box.setPieces(pieces));
    this.shape = shape;
    if (!this.#movesCaret || (this.mode.isBusy && !live)) return;
    this.#movesCaret = false;
    if (this.kind !== "notebook") return;
    const caret = (reply === head ? box.endOf(head) : null) ?? changeEnd;
    box.area.setSelectionRange(caret, caret);
    box.reveal(caret);
  }

  /** Like `save`, for a step that is already in the queue. */
  async #save() {
    const { box, mode, outbox } = this;
    const hadTyping = box.hasTyping;
    this.queueTyping();
    const { edits } = outbox;
    if (!edits.length && !hadTyping) return true;
    const frame = await this.#widget.server.save({ ...this.place(), edits, length: codePoints(box.text) });
    if (frame.error) {
      mode.showProblem(frame.error === NO_ANSWER ? NOT_SAVED_YET : `Not saved. ${frame.error}`);
      this.#autosave.schedule(RETRY_MS);
      return false;
    }
    outbox.acknowledge(edits.length);
    if (mode.problem.startsWith("Not saved")) mode.showProblem(null);
    if (frame.is_merged) this.#widget.page.notify("That passage was also changed elsewhere. Both texts are kept.");
    this.follower.receive(frame);
    return true;
  }
}
