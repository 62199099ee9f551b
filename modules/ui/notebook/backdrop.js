/** @import { Piece } from "./types.d.ts" */
import { make } from "../shared/dom.js";

/** @typedef {[text: string, className: string][]} Line */

/**
 * Split the pieces into lines of runs, with a marker at the position `cut`.
 * @param {Piece[]} pieces @param {number} cut
 */
function linesOf(pieces, cut) {
  /** @type {Line[]} */
  const lines = [[]];
  let position = 0;
  /** @param {string} text @param {string} className */
  function add(text, className) {
    text.split("\n").forEach((part, index) => {
      if (index) lines.push([]);
      if (part) lines[lines.length - 1].push([part, className]);
    });
  }
  for (const { text, reply } of pieces) {
    const [className, at] = [reply ? "generated" : "", cut - position];
    if (cut > 0 && at >= 0 && at < text.length) {
      add(text.slice(0, at), className);
      lines[lines.length - 1].push(["", "cut"]);
      add(text.slice(at), className);
    } else add(text, className);
    position += text.length;
  }
  return lines;
}

/** @param {Line} old @param {Line} fresh */
const isSame = (old, fresh) =>
  old.length === fresh.length &&
  old.every(([text, className], at) => text === fresh[at][0] && className === fresh[at][1]);

/** A copy of the text that lies behind the text box, and carries the tints that a <textarea> cannot show. */
export class Backdrop {
  /** @type {Line[]} */
  #lines = [];
  #element;

  /** @param {HTMLElement} element */
  constructor(element) {
    this.#element = element;
  }

  /** Redraw the lines that have changed. @param {Piece[]} pieces @param {number} cut */
  draw(pieces, cut) {
    const [old, lines] = [this.#lines, linesOf(pieces, cut)];
    const shorter = Math.min(old.length, lines.length);
    let [start, kept] = [0, 0];
    while (start < shorter && isSame(old[start], lines[start])) start++;
    while (kept < shorter - start && isSame(old[old.length - 1 - kept], lines[lines.length - 1 - kept])) kept++;
    for (let left = old.length - kept - start; left > 0; left--) this.#element.children[start].remove();
    const fresh = new DocumentFragment();
    for (const runs of lines.slice(start, lines.length - kept)) {
      const spans = runs.map(([textContent, className]) => make("span", { textContent, className }));
      fresh.append(make("div", {}, ...spans, "\n"));
    }
    this.#element.insertBefore(fresh, this.#element.children[start] ?? null);
    this.#lines = lines;
  }

  /**
   * Return the range of the character at a position, which tells where it is on the screen.
   * @param {number} position
   */
  rangeAt(position) {
    const walker = document.createTreeWalker(this.#element, NodeFilter.SHOW_TEXT);
    const length = () => walker.currentNode.nodeValue?.length ?? 0;
    while (walker.nextNode() && position >= length()) position -= length();
    const range = new Range();
    range.setStart(walker.currentNode, Math.min(position, length() - 1));
    range.setEnd(walker.currentNode, range.startOffset + 1);
    return range;
  }
}
