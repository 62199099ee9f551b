// What is drawn beside the text box: the Markdown and Tokens views, the tree, a weave, and the count of tokens.
const reader = find(".reader");
const blocks = find(".blocks");
const tree = find(".tree");
const weaving = find(".weaving");
let drawnBlocks = [];
let pages = 1;
let measured = null;
let hiddenWeave = null;

const view = () => root.dataset.view;

const paced = (task, pause) => oneAtATime(task, () => (busy ? pause : 0));

const look = paced(async () => {
  const asking = { document: opened, view: view(), pages, cut: measured?.cut ?? 0 };
  const { blocks: wanted, more } = asking.view === "raw" ? {} : await call("look", asking);
  if (!wanted || asking.view !== view() || asking.document !== opened) return;
  keepingBottom(reader, () => {
    [...blocks.children].slice(wanted.length).forEach((block) => block.remove());
    wanted.forEach((html, index) => {
      const block = blocks.children[index] ?? blocks.appendChild(make("div", { className: view() === "markdown" ? "rich" : "" }));
      if (html !== drawnBlocks[index]) drawHtml(block, html);
    });
    blocks.classList.toggle("blank", !wanted.some(Boolean));
    find(".earlier").hidden = !more;
  });
  drawnBlocks = wanted;
}, 150);

function clearReader() {
  [drawnBlocks, pages] = [[], 1];
  blocks.replaceChildren();
}

function setView(name) {
  root.dataset.view = name;
  for (const button of findAll(".views button")) button.ariaPressed = button.value === name;
  blocks.classList.toggle("tokens", name === "tokens");
  blocks.ariaLabel = name === "tokens" ? "Tokens. Arrow keys move, and Enter shows the alternatives" : "Rendered text";
  clearReader();
  if (name === "raw") reveal(box.selectionEnd);
  inTurn(save).then(look).then(measure);
}

const drawTree = paced(async () => {
  const { rows, head } = tree.hidden ? {} : await call("tree", { document: opened });
  if (!rows) return;
  const hadFocus = tree.contains(document.activeElement);
  const buttons = [{ message: null, depth: 0, text: "Empty page", is_shown: true }, ...rows].map((row) => {
    const text = row.text.trim() || (row.is_reply ? "No text" : "An edit");
    const button = make("button", { title: text, tabIndex: row.message === head ? 0 : -1, onclick: () => walk("go", row.message) });
    for (const name of ["reply", "fork", "shown"]) button.classList.toggle(name, Boolean(row[`is_${name}`]));
    button.style.setProperty("--depth", Math.min(row.depth, 6));
    button.ariaCurrent = row.message === head ? "true" : null;
    button.append(make("span", { textContent: text }));
    return button;
  });
  tree.replaceChildren(...buttons);
  find("[aria-current]", tree)?.scrollIntoView({ block: "nearest" });
  if (hadFocus) find("[aria-current]", tree)?.focus();
}, 300);

function drawStrands({ strands, head }) {
  const cards = find(".strands");
  weaving.dataset.first = strands[0]?.message ?? "";
  weaving.hidden = !strands.length || weaving.dataset.first === hiddenWeave;
  cards.style.setProperty("--columns", strands.length > 4 ? Math.ceil(strands.length / 2) : strands.length);
  [...cards.children].slice(strands.length).forEach((card) => card.remove());
  strands.forEach(({ message, text }, index) => {
    const card = cards.children[index] ?? cards.appendChild(make("button", { title: `Alt+${index + 1}` }));
    Object.assign(card, { ariaPressed: message === head, onclick: () => walk("pick", message) });
    const compact = text.replace(/\n+/g, " ↵ ").trimStart();
    if (card.textContent !== compact) card.textContent = compact;
  });
}

// The place to write at, if that is not the end.
function cursor() {
  const at = box.selectionEnd;
  return kind === "notebook" && view() === "raw" && at < shownText.length ? placeIn(shownText.slice(0, at), shownText.slice(at)) : null;
}

function drawCount(written = 0) {
  find(".count").hidden = !measured;
  if (!measured) return;
  const { tokens, dropped_tokens, limit, is_exact, isPartial } = measured;
  const total = `${is_exact ? "" : "About "}${counted(tokens + dropped_tokens + written, "token")}${isPartial ? " to the cursor" : ""}`;
  find(".count").textContent = dropped_tokens ? `${total}, ${(tokens + written).toLocaleString()} in view` : limit ? `${total} of ${limit.toLocaleString()}` : total;
}

const measure = paced(async () => {
  if (busy || !opened || !root.offsetParent || !isSaved()) return;
  const [asking, text] = [{ document: opened, cursor: cursor(), settings: settings() }, shownText];
  const answer = await call("measure", asking);
  if (busy || asking.document !== opened || text !== shownText) return;
  const oldCut = measured?.cut;
  measured = answer.error ? null : { ...answer, isPartial: Boolean(asking.cursor) };
  say(find(".warning"), answer.warnings?.join("\n"));
  cut = [...text.slice(0, 2 * (answer.cut ?? 0))].slice(0, answer.cut).join("").length;
  drawBackdrop();
  drawCount();
  if (oldCut !== measured?.cut) look();
}, 0);

async function showPrompt() {
  await Promise.all([inTurn(save), optionsSaved()]);
  const { prompt, lore, error } = await call("measure", { document: opened, cursor: cursor(), settings: settings() });
  if (error) return showProblem(error);
  say(find(".preview .note"), lore.length ? `Lore in use: ${lore.join("; ")}.` : null);
  find(".preview pre").textContent = prompt;
  find(".preview").showModal();
}

const measureSoon = debounced(measure, 250);
for (const change of ["model", "options", "files", "settings"]) hear(change, measureSoon);
for (const change of ["keyup", "pointerup"]) box.addEventListener(change, measureSoon);
for (const button of findAll(".views button")) button.addEventListener("click", () => setView(button.value));
find(".earlier").addEventListener("click", () => {
  pages++;
  look();
});
find(".count").addEventListener("click", showPrompt);
find(".preview .copy").addEventListener("click", () => copy(find(".preview pre").textContent));
find(".preview .close").addEventListener("click", () => find(".preview").close());
find(".show-tree").addEventListener("click", () => {
  tree.hidden = !tree.hidden;
  find(".show-tree").ariaPressed = !tree.hidden;
  drawTree();
});
find(".close", weaving).addEventListener("click", () => {
  [hiddenWeave, weaving.hidden] = [weaving.dataset.first, true];
  box.focus();
});
tree.addEventListener("keydown", (event) => {
  const next = event.target[{ ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key]];
  if (next) event.preventDefault();
  next?.focus();
});
