import assert from "node:assert/strict";
import test from "node:test";
import {
  CONTEXT,
  codePoints,
  codeUnits,
  collectEdits,
  difference,
  isTyped,
  noteTyping,
  placeIn,
  textOf,
  typedChange,
} from "../../modules/ui/notebook/edits.js";
import { applyChange, forSeeds, typeAtRandom } from "./typing.js";

test("a difference turns one text into the other, splits no character and has none in common at its ends", () => {
  forSeeds((random) => {
    const old = random.text();
    const [start, end] = random.selection(old);
    const fresh = applyChange(old, { start, end, text: random.text() });
    const change = difference(old, fresh, random.pick([0, random.upTo(fresh.length)]));
    const [removed, added] = [old.slice(change.start, change.end), change.text];
    assert.equal(applyChange(old, change), fresh);
    assert.ok([old.slice(0, change.start), removed, added].every((part) => part.isWellFormed()));
    if (!removed || !added) return;
    for (const at of [0, -1]) assert.notEqual([...removed].at(at), [...added].at(at));
  });
});

test("a repeated letter is placed where the caret is", () => {
  assert.deepEqual(typedChange("aaa", "aaaa", [1, 1], 2), { start: 1, end: 1, text: "a" });
  assert.deepEqual(typedChange("aaa", "aa", [1, 1], 0), { start: 0, end: 1, text: "" });
});

test("a selected phrase is replaced whole, but a long selection only where it differs", () => {
  assert.deepEqual(typedChange("a cat sat", "a cot sat", [2, 5], 5), { start: 2, end: 5, text: "cot" });
  const long = "x".repeat(300);
  assert.deepEqual(typedChange(`a${long}`, `b${long}`, [0, 301], 301), { start: 0, end: 1, text: "b" });
});

test("after any typing, the pieces hold both the new text and the old one", () => {
  forSeeds((random) => {
    const old = random.pieces();
    const copy = structuredClone(old);
    const { pieces, text } = typeAtRandom(random, old);
    assert.equal(textOf(pieces), text);
    assert.equal(pieces.map((piece) => piece.replaced ?? piece.text).join(""), textOf(old));
    assert.deepEqual(old, copy);
  });
});

test("typed text is never tinted as a reply, and a reply that was cut into says so", () => {
  forSeeds((random) => {
    const old = random.pieces();
    for (const piece of typeAtRandom(random, old).pieces.filter((each) => each.reply)) {
      const { text } = old.find((each) => each.reply === piece.reply);
      assert.ok(!isTyped(piece) && text.includes(piece.text));
      assert.equal(Boolean(piece.isChanged), piece.text !== text);
    }
  });
});

test("what is typed at an empty reply goes after it", () => {
  const pieces = [
    { text: "Once", reply: 0 },
    { text: "", reply: 7 },
  ];
  assert.deepEqual(noteTyping(pieces, { start: 4, end: 4, text: "!" }), [
    ...pieces,
    { text: "!", reply: 0, replaced: "" },
  ]);
});

test("typing that is taken back makes no edit", () => {
  const typed = noteTyping([{ text: "ab", reply: 1 }], { start: 1, end: 1, text: "x" });
  assert.deepEqual(collectEdits(noteTyping(typed, { start: 1, end: 2, text: "" })).edits, []);
});

test("collecting keeps the text, and yields each edit once", () => {
  forSeeds((random) => {
    const typed = typeAtRandom(random, random.pieces());
    const { pieces } = collectEdits(typed.pieces);
    assert.equal(textOf(pieces), typed.text);
    assert.ok(!pieces.some(isTyped));
    assert.deepEqual(collectEdits(pieces), { edits: [], pieces });
  });
});

test("a place counts code points, and has whole characters around it", () => {
  forSeeds((random) => {
    const [before, after] = [[...random.text()], [...random.text()]];
    const expected = {
      start: before.length,
      before: before.slice(-CONTEXT).join(""),
      after: after.slice(0, CONTEXT).join(""),
    };
    assert.deepEqual(placeIn(before.join(""), after.join("")), expected);
    assert.equal(codeUnits([...before, ...after].join(""), codePoints(before.join(""))), before.join("").length);
  });
});
