/** @import { Widget } from "../shared/widget.js" */
/** @import { Change, Piece } from "./types.d.ts" */
import { listen } from "../shared/dom.js";
import { debounced } from "../shared/scheduling.js";
import { Backdrop } from "./backdrop.js";
import { collectEdits, difference, isTyped, noteTyping, placeIn, textOf, typedChange } from "./edits.js";

const SLOW_LINE = 4000; // characters. Laying out a longer line twice would delay the keystroke

/** A document's text box. It knows which pieces of its text were generated, and which were typed and not yet sent. */
export class TextBox {
  text = "";
  isComposing = false;
  /** @type {Piece[]} */
  #pieces = [];
  /** The position from which the text fits in the model's context. */
  #cut = 0;
  /** The selection before the input that is under way. @type {[number, number]} */
  #selection = [0, 0];
  #drawSoon = debounced(() => this.#draw(), 200);

  /** @param {Widget<unknown>} widget */
  constructor({ find }) {
    const area = find("textarea.text");
    this.area = area;
    this.paper = find(".paper");
    this.backdrop = new Backdrop(find(".backdrop"));
    listen(area, "beforeinput", () => (this.#selection = [area.selectionStart, area.selectionEnd]));
    listen(area, "input", () => this.#noteInput());
    listen(area, "compositionstart", () => (this.isComposing = true));
    listen(area, "compositionend", () => (this.isComposing = false));
  }

  get hasTyping() {
    return this.#pieces.some(isTyped);
  }

  /** Return what was typed since the last call, as edits. */
  takeEdits() {
    const { edits, pieces } = collectEdits(this.#pieces);
    this.#pieces = pieces;
    return edits;
  }

  /** Show the server's text. Returns where the changed part ends. @param {[string, number][]} pieces */
  setPieces(pieces) {
    this.#pieces = pieces.map(([text, reply]) => ({ text, reply }));
    const change = difference(this.text, textOf(this.#pieces));
    this.#apply(change);
    return change.start + change.text.length;
  }

  /**
   * Update a reply's text, unless the user has begun to change it. Saving that stops it.
   * @param {unknown} reply @param {string} text
   */
  growReply(reply, text) {
    const piece = this.#pieces.find((each) => each.reply === reply);
    if (!piece || piece.isChanged) return;
    const change = difference(piece.text, text);
    const offset = (this.endOf(reply) ?? 0) - piece.text.length;
    piece.text = text;
    this.#apply({ ...change, start: offset + change.start, end: offset + change.end });
  }

  /** @param {number} position */
  setCut(position) {
    this.#cut = position;
    this.#draw();
  }

  /** Return where a reply ends, or null if it is not in the text. @param {unknown} reply */
  endOf(reply) {
    const last = this.#pieces.findLastIndex((piece) => piece.reply === reply);
    return last < 0 ? null : this.#pieces.slice(0, last + 1).reduce((sum, piece) => sum + piece.text.length, 0);
  }

  /** Return the reply that the caret is in or just after, or 0. */
  replyAtCaret() {
    let end = 0;
    for (const { text, reply } of this.#pieces) {
      end += text.length;
      if (end >= this.area.selectionEnd) return reply;
    }
    return 0;
  }

  /** @param {number} position */
  cursorAt(position) {
    return placeIn(this.text.slice(0, position), this.text.slice(position));
  }

  /** Scroll a position into view. @param {number} position */
  reveal(position) {
    this.#draw();
    const { top, bottom } = this.backdrop.rangeAt(position).getBoundingClientRect();
    const view = this.paper.getBoundingClientRect();
    if (top < view.top || bottom > view.bottom) this.paper.scrollTop += top - view.top - view.height / 2;
  }

  #draw() {
    this.backdrop.draw(this.#pieces, this.#cut);
  }

  /** Replace only the changed range, so that the caret and the scroll position stay. @param {Change} change */
  #apply({ start, end, text }) {
    const { area } = this;
    if (start !== end || text) {
      const moved = (/** @type {number} */ at) =>
        at >= end ? at + text.length - (end - start) : Math.min(at, start + text.length);
      const { selectionStart, selectionEnd, selectionDirection } = area;
      area.setRangeText(text, start, end);
      area.setSelectionRange(moved(selectionStart), moved(selectionEnd), selectionDirection);
      this.text = area.value;
    }
    this.#draw();
  }

  #noteInput() {
    const { value, selectionEnd } = this.area;
    const change = typedChange(this.text, value, this.#selection, selectionEnd);
    const { start, end, text } = change;
    this.#selection = [0, 0];
    this.#pieces = noteTyping(this.#pieces, change);
    this.text = value;
    if (start < this.#cut) this.#cut = Math.max(this.#cut + text.length - (end - start), start);
    const lineLength = `${value}\n`.indexOf("\n", start) - value.lastIndexOf("\n", start - 1);
    if (lineLength > SLOW_LINE) this.#drawSoon();
    else this.#draw();
  }
}
