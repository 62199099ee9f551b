// Pure functions that turn typing into edits, which modules/notebook/edits.py applies.
/** @import { Change, Cursor, Edit, Piece } from "./types.d.ts" */

export const CONTEXT = 32; // code points on each side of an edit, as edits.py expects
const LONGEST_PHRASE = 200; // characters

/** @param {Piece} piece */
export const isTyped = (piece) => piece.replaced !== undefined;

/** @param {Piece[]} pieces */
export const textOf = (pieces) => pieces.map((piece) => piece.text).join("");

/** The length that Python gives a text. @param {string} text */
export const codePoints = (text) => text.length - (text.match(/[\ud800-\udbff][\udc00-\udfff]/g)?.length ?? 0);

/** The length that JavaScript gives a text's first `count` code points. @param {string} text @param {number} count */
export const codeUnits = (text, count) => [...text.slice(0, 2 * count)].slice(0, count).join("").length;

/** @param {string} text @param {number} at */
const isLowSurrogate = (text, at) => (text.charCodeAt(at) & 0xfc00) === 0xdc00;

/**
 * Return the smallest change that turns one text into the other without splitting a surrogate pair.
 * @param {string} old @param {string} fresh
 * @param {number} tail How much of the end is matched first. It settles where a repeated letter was typed.
 * @returns {Change}
 */
export function difference(old, fresh, tail = 0) {
  const shorter = Math.min(old.length, fresh.length);
  let [start, kept] = [0, 0];
  const keepEnd = (/** @type {number} */ most) => {
    while (kept < most && old[old.length - 1 - kept] === fresh[fresh.length - 1 - kept]) kept++;
    if (kept && isLowSurrogate(old, old.length - kept)) kept--;
  };
  keepEnd(Math.min(shorter, tail));
  while (start < shorter - kept && old[start] === fresh[start]) start++;
  if (start && isLowSurrogate(old, start)) start--;
  keepEnd(shorter - start);
  return { start, end: old.length - kept, text: fresh.slice(start, fresh.length - kept) };
}

/**
 * Return the change that one input event made. A selected phrase is replaced whole, whatever letters the new text
 * shares with it, because another tab may have changed that phrase too.
 * @param {string} old @param {string} fresh
 * @param {[number, number]} selection Before the input. @param {number} caret After the input.
 * @returns {Change}
 */
export function typedChange(old, fresh, [start, end], caret) {
  const [head, tail] = [old.slice(0, start), old.slice(end)];
  const isPhrase = start < end && end - start <= LONGEST_PHRASE;
  if (!isPhrase || !fresh.startsWith(head) || !fresh.slice(start).endsWith(tail)) {
    return difference(old, fresh, fresh.length - caret);
  }
  return { start, end, text: fresh.slice(start, fresh.length - tail.length) };
}

/**
 * Return the pieces after a typed change, which merges with the typed pieces that it touches.
 * What is typed at the end of a reply goes after it, even while that reply is empty.
 * @param {Piece[]} pieces @param {Change} change
 */
export function noteTyping(pieces, { start, end, text }) {
  /** @type {[Piece[], Piece[]]} */
  const [before, after] = [[], []];
  let [position, head, tail, replaced] = [0, "", "", ""];
  for (const piece of pieces) {
    const [from, to] = [start - position, end - position];
    position += piece.text.length;
    const [left, right] = [piece.text.slice(0, Math.max(from, 0)), piece.text.slice(Math.max(to, 0))];
    if (isTyped(piece) && to >= 0 && from <= piece.text.length) {
      [head, tail] = [head + left, right + tail];
      replaced += piece.replaced;
    } else if (from >= piece.text.length) before.push(piece);
    else if (to <= 0) after.push(piece);
    else {
      if (left) before.push({ ...piece, text: left, isChanged: true });
      if (right) after.push({ ...piece, text: right, isChanged: true });
      replaced += piece.text.slice(Math.max(from, 0), to);
    }
  }
  return [...before, { text: head + text + tail, reply: 0, replaced }, ...after];
}

/** Describe the position between two texts. @param {string} before @param {string} after @returns {Cursor} */
export const placeIn = (before, after) => ({
  start: codePoints(before),
  before: [...before.slice(-2 * CONTEXT)].slice(-CONTEXT).join(""),
  after: after.slice(0, codeUnits(after, CONTEXT)),
});

/**
 * Return the typed pieces as edits, and the pieces with none marked as typed any more. The server applies the edits
 * from left to right, so each has the new text before it and the old text after it.
 * @param {Piece[]} pieces @returns {{edits: Edit[], pieces: Piece[]}}
 */
export function collectEdits(pieces) {
  const edits = pieces.flatMap(({ text, replaced }, index) => {
    if (replaced === undefined || replaced === text) return [];
    const after = pieces.slice(index + 1).map((later) => later.replaced ?? later.text);
    return { ...placeIn(textOf(pieces.slice(0, index)), after.join("")), removed: replaced, text };
  });
  return { edits, pieces: pieces.filter((piece) => piece.text || piece.reply).map(({ replaced, ...piece }) => piece) };
}
