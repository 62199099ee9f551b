// Seeded random texts, and a typist who edits them as a browser's input events would.
import { collectEdits, noteTyping, textOf, typedChange } from "../../modules/ui/notebook/edits.js";

// Few letters, so that texts repeat themselves. The emoji share their first or their second surrogate.
const ALPHABETS = [["a"], ["a", "b"], ["a", " ", "\n", "é", "水"], ["😀", "😁", "🈀", "a"]];

export class Random {
  #state;

  constructor(seed) {
    this.#state = Math.imul(seed + 1, 0x9e3779b9);
    this.alphabet = this.pick(ALPHABETS);
  }

  /** A whole number from 0 to `most`, from the high bits of a linear congruential generator. */
  upTo(most) {
    this.#state = (Math.imul(this.#state, 1664525) + 1013904223) >>> 0;
    return Math.floor((this.#state / 2 ** 32) * (most + 1));
  }

  pick(items) {
    return items[this.upTo(items.length - 1)];
  }

  /** Often empty or short, and sometimes longer than an edit's context or a phrase. */
  text() {
    return Array.from({ length: this.upTo(this.pick([0, 3, 40, 250])) }, () => this.pick(this.alphabet)).join("");
  }

  pieces() {
    return Array.from({ length: this.upTo(4) }, (_, index) => ({
      text: this.text(),
      reply: this.pick([0, index + 1]),
    }));
  }

  /** A caret or a selection that splits no character. */
  selection(text) {
    const characters = [...text];
    const start = this.pick([0, characters.length, this.upTo(characters.length), this.upTo(characters.length)]);
    const end = start + this.upTo(this.pick([0, 3, 300]));
    return [start, end].map((count) => characters.slice(0, count).join("").length);
  }
}

/** Run a check for many seeds, and name the one that fails. */
export function forSeeds(check) {
  for (let seed = 0; seed < 2000; seed++) {
    try {
      check(new Random(seed));
    } catch (cause) {
      throw new Error(`Seed ${seed}: ${cause.message}`, { cause });
    }
  }
}

export const applyChange = (old, { start, end, text }) => old.slice(0, start) + text + old.slice(end);

/** Make a few random changes. Returns the pieces, and the text that the box then has. */
export function typeAtRandom(random, pieces) {
  let text = textOf(pieces);
  for (let left = random.upTo(5); left >= 0; left--) {
    const [[start, end], typed] = [random.selection(text), random.text()];
    const fresh = applyChange(text, { start, end, text: typed });
    const selection = random.pick([[start, end], [end, end], random.selection(text)]); // as for Backspace, or a drop
    pieces = noteTyping(pieces, typedChange(text, fresh, selection, start + typed.length));
    text = fresh;
  }
  return { pieces, text };
}

/** A first text, and then for each of several saves its edits and the box's text. */
export function session(random) {
  let pieces = random.pieces();
  const first = textOf(pieces);
  const saves = Array.from({ length: 3 }, () => {
    const typed = typeAtRandom(random, pieces);
    const collected = collectEdits(typed.pieces);
    pieces = collected.pieces;
    return { edits: collected.edits, text: typed.text };
  });
  return { first, saves };
}
