// The text box, and which of its pieces were generated. The tints are drawn on a copy of the text that lies behind it.
const SLOW_LINE = 4000; // characters. Laying out a longer line twice would hold up the keystroke
const A_PHRASE = 200; // characters
const box = find(".text");
const backdrop = find(".backdrop");
const paper = find(".paper");
let pieces = []; // { text, reply }. One that is typed and not yet sent also has the text that it `replaced`
let shownText = "";
let cut = 0; // where the model's view begins
let drawnLines = [];
let isComposing = false;
let selected = [0, 0]; // before the input that is under way

const isTyped = (piece) => piece.replaced !== undefined;
const isLowSurrogate = (text, at) => (text.charCodeAt(at) & 0xfc00) === 0xdc00;

// The least that turns one text into the other, with at most `tail` characters kept at the end.
function difference(old, fresh, tail = Infinity) {
  const shorter = Math.min(old.length, fresh.length);
  let [start, kept] = [0, 0];
  const keepEnd = (most) => {
    while (kept < most && old[old.length - 1 - kept] === fresh[fresh.length - 1 - kept]) kept++;
  };
  if (tail < Infinity) keepEnd(Math.min(shorter, tail));
  while (start < shorter - kept && old[start] === fresh[start]) start++;
  keepEnd(shorter - start);
  if (start && isLowSurrogate(old, start)) start--;
  if (kept && isLowSurrogate(old, old.length - kept)) kept--;
  return { start, end: old.length - kept, text: fresh.slice(start, fresh.length - kept) };
}

// What is typed at the end of a reply goes behind it, also while that is still empty.
function noteTyping({ start, end, text }) {
  const [before, after, typed] = [[], [], { text, reply: 0, replaced: "" }];
  let [position, head, tail] = [0, "", ""];
  for (const piece of pieces) {
    const [from, to] = [start - position, end - position];
    position += piece.text.length;
    const [left, right] = [piece.text.slice(0, Math.max(from, 0)), piece.text.slice(Math.max(to, 0))];
    if (isTyped(piece) && to >= 0 && from <= piece.text.length) {
      [head, tail] = [head + left, right + tail];
      typed.replaced += piece.replaced;
    } else if (from >= piece.text.length) before.push(piece);
    else if (to <= 0) after.push(piece);
    else {
      if (left) before.push({ ...piece, text: left, isChanged: true });
      if (right) after.push({ ...piece, text: right, isChanged: true });
      typed.replaced += piece.text.slice(Math.max(from, 0), to);
    }
  }
  typed.text = head + text + tail;
  pieces = [...before, typed, ...after];
  if (start < cut) cut = Math.max(cut + text.length - (end - start), start);
}

// Change the box as little as possible, so that the caret and the scroll position stay.
function putText({ start, end, text }) {
  if (start === end && !text) return;
  const moved = (place) => (place >= end ? place + text.length - (end - start) : Math.min(place, start + text.length));
  const selection = [moved(box.selectionStart), moved(box.selectionEnd), box.selectionDirection];
  box.setRangeText(text, start, end);
  box.setSelectionRange(...selection);
  shownText = box.value;
}

// Returns where the change ends.
function setPieces(given) {
  pieces = given.map(([text, reply]) => ({ text, reply }));
  const change = difference(shownText, pieces.map((piece) => piece.text).join(""));
  putText(change);
  drawBackdrop();
  return change.start + change.text.length;
}

function endOf(reply) {
  const last = pieces.findLastIndex((piece) => piece.reply === reply);
  return last < 0 ? null : pieces.slice(0, last + 1).reduce((sum, piece) => sum + piece.text.length, 0);
}

// A reply that the user has begun to change is left alone. Saving that change stops it.
function growReply(reply, text) {
  const piece = pieces.find((each) => each.reply === reply);
  if (!piece || piece.isChanged) return;
  const change = difference(piece.text, text);
  const start = endOf(reply) - piece.text.length;
  piece.text = text;
  putText({ ...change, start: start + change.start, end: start + change.end });
  drawBackdrop();
}

// Each line as its runs: [text, class name].
function lines() {
  const found = [[]];
  let position = 0;
  const add = (text, kind) =>
    text.split("\n").forEach((part, index) => {
      if (index) found.push([]);
      if (part) found.at(-1).push([part, kind]);
    });
  for (const { text, reply } of pieces) {
    const [kind, at] = [reply ? "generated" : "", cut - position];
    const isCut = cut > 0 && at >= 0 && at < text.length;
    add(isCut ? text.slice(0, at) : text, kind);
    if (isCut) found.at(-1).push(["", "cut"]);
    if (isCut) add(text.slice(at), kind);
    position += text.length;
  }
  return found;
}

function drawBackdrop() {
  const wanted = lines();
  const isSame = (old, fresh) => old.length === fresh.length && old.every(([text, kind], at) => text === fresh[at][0] && kind === fresh[at][1]);
  const shorter = Math.min(drawnLines.length, wanted.length);
  let [start, kept] = [0, 0];
  while (start < shorter && isSame(drawnLines[start], wanted[start])) start++;
  while (kept < shorter - start && isSame(drawnLines.at(-1 - kept), wanted.at(-1 - kept))) kept++;
  for (let left = drawnLines.length - kept - start; left > 0; left--) backdrop.children[start].remove();
  const fresh = new DocumentFragment();
  for (const runs of wanted.slice(start, wanted.length - kept)) {
    fresh.appendChild(make("div")).append(...runs.map(([textContent, className]) => make("span", { textContent, className })), "\n");
  }
  backdrop.insertBefore(fresh, backdrop.children[start] ?? null);
  drawnLines = wanted;
}

const drawBackdropSoon = debounced(drawBackdrop, 200);

// The character at a position, as it lies in the backdrop.
function rangeAt(position) {
  const walker = document.createTreeWalker(backdrop, NodeFilter.SHOW_TEXT);
  while (walker.nextNode() && position >= walker.currentNode.length) position -= walker.currentNode.length;
  const range = new Range();
  range.setStart(walker.currentNode, Math.min(position, walker.currentNode.length - 1));
  range.setEnd(walker.currentNode, range.startOffset + 1);
  return range;
}

function reveal(position) {
  drawBackdrop();
  const [{ top, bottom }, frame] = [rangeAt(position).getBoundingClientRect(), paper.getBoundingClientRect()];
  if (top < frame.top || bottom > frame.bottom) paper.scrollTop += top - frame.top - frame.height / 2;
}

// Words that are written over count whole, whatever letters the new ones share: another tab may have changed them too.
function typedChange(text) {
  const [start, end] = selected;
  const [head, tail] = [shownText.slice(0, start), shownText.slice(end)];
  const isOverwritten = start < end && end - start <= A_PHRASE && text.startsWith(head) && text.slice(start).endsWith(tail);
  if (isOverwritten) return { start, end, text: text.slice(start, text.length - tail.length) };
  return difference(shownText, text, text.length - box.selectionEnd);
}

box.addEventListener("beforeinput", () => (selected = [box.selectionStart, box.selectionEnd]));
box.addEventListener("input", () => {
  const text = box.value;
  const change = typedChange(text);
  selected = [0, 0];
  noteTyping(change);
  shownText = text;
  const lineLength = `${text}\n`.indexOf("\n", change.start) - text.lastIndexOf("\n", change.start - 1);
  lineLength > SLOW_LINE ? drawBackdropSoon() : drawBackdrop();
});
box.addEventListener("compositionstart", () => (isComposing = true));
box.addEventListener("compositionend", () => (isComposing = false));
