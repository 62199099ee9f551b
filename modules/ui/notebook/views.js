// What is drawn beside the text box: the Markdown and Tokens views, the tree of versions, and a weave.
/** @import { Widget } from "../shared/widget.js" */
/** @import { OpenDocument } from "./document.js" */
/** @import { DocumentFrame, DocumentServer, TreeRow } from "./types.d.ts" */
import { findOptional, keepingBottom, listen, make } from "../shared/dom.js";
import { drawHtml, resizeList } from "../shared/drawing.js";
import { coalesced } from "../shared/scheduling.js";

const TOKENS_LABEL = "Tokens. Arrow keys move, and Enter shows the alternatives";

/**
 * The Markdown and Tokens views, which the server renders in blocks.
 * @param {Widget<DocumentServer>} widget @param {OpenDocument} doc
 * @param {() => number} cut Returns how many code points are left out of the prompt.
 */
export function readerView({ server, find, findAll, onClick }, doc, cut) {
  const blocks = find(".blocks");
  /** @type {string[]} */
  let drawn = [];
  let pages = 1;

  async function load() {
    const { id, view } = doc;
    if (view === "raw") return;
    const { blocks: wanted, more } = await server.look({ document: id, view, pages, cut: cut() });
    if (!wanted || view !== doc.view || id !== doc.id) return;
    keepingBottom(find(".reader"), () => {
      const elements = resizeList(blocks, wanted.length, () =>
        make("div", { className: view === "markdown" ? "rich" : "" }),
      );
      for (const [index, html] of wanted.entries()) if (html !== drawn[index]) drawHtml(elements[index], html);
      blocks.classList.toggle("blank", !wanted.some(Boolean));
      find(".earlier").hidden = !more;
    });
    drawn = wanted;
  }

  function clear() {
    [drawn, pages] = [[], 1];
    blocks.replaceChildren();
  }

  /** @param {string} view */
  async function show(view) {
    doc.mode.root.dataset.view = view;
    for (const button of findAll(".views button")) button.ariaPressed = String(button.value === view);
    blocks.classList.toggle("tokens", view === "tokens");
    blocks.ariaLabel = view === "tokens" ? TOKENS_LABEL : "Rendered text";
    clear();
    if (view === "raw") doc.box.reveal(doc.box.area.selectionEnd);
    await doc.save();
    await refresh();
  }

  const refresh = coalesced(load, () => (doc.mode.isBusy ? 150 : 0));
  onClick(".earlier", () => {
    pages++;
    refresh();
  });
  return { refresh, clear, show };
}

/** @param {TreeRow} row @param {boolean} isHead @param {() => void} onclick */
function treeButton(row, isHead, onclick) {
  const title = row.text.trim() || (row.is_reply ? "No text" : "An edit");
  const button = make("button", { title, tabIndex: isHead ? 0 : -1, onclick }, make("span", {}, title));
  button.classList.toggle("reply", Boolean(row.is_reply));
  button.classList.toggle("fork", Boolean(row.is_fork));
  button.classList.toggle("shown", row.is_shown);
  button.style.setProperty("--depth", String(Math.min(row.depth, 6)));
  button.ariaCurrent = isHead ? "true" : null;
  return button;
}

/** The tree of a document's versions. @param {Widget<DocumentServer>} widget @param {OpenDocument} doc */
export function treeView({ server, find, onClick }, doc) {
  const tree = find(".tree");

  async function load() {
    if (tree.hidden) return;
    const { rows, head } = await server.tree({ document: doc.id });
    if (!rows) return;
    const hadFocus = tree.contains(document.activeElement);
    const all = [{ message: null, depth: 0, text: "Empty page", is_shown: true }, ...rows];
    tree.replaceChildren(...all.map((row) => treeButton(row, row.message === head, () => doc.walk("go", row.message))));
    const current = findOptional("[aria-current]", tree);
    current?.scrollIntoView({ block: "nearest" });
    if (hadFocus) current?.focus();
  }

  const refresh = coalesced(load, () => (doc.mode.isBusy ? 300 : 0));
  onClick(".show-tree", () => {
    tree.hidden = !tree.hidden;
    find(".show-tree").ariaPressed = String(!tree.hidden);
    refresh();
  });
  listen(tree, "keydown", (event) => {
    const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[
      event.key
    ];
    if (!(next instanceof HTMLElement)) return;
    event.preventDefault();
    next.focus();
  });
  return { refresh };
}

/** A weave's continuations, as cards to pick from. @param {Widget<unknown>} widget @param {OpenDocument} doc */
export function weaveView({ find, onClick }, doc) {
  const [panel, cards] = [find(".weaving"), find(".strands")];
  /** The first message of the weave that the user has closed. @type {number | undefined} */
  let closed;

  /** @param {DocumentFrame} frame */
  function draw({ strands, head }) {
    panel.hidden = !strands.length || strands[0].message === closed;
    cards.style.setProperty("--columns", String(strands.length > 4 ? Math.ceil(strands.length / 2) : strands.length));
    resizeList(cards, strands.length, (index) => make("button", { title: `Alt+${index + 1}` })).forEach(
      (card, index) => {
        const { message, text } = strands[index];
        Object.assign(card, { ariaPressed: String(message === head), onclick: () => doc.walk("pick", message) });
        const compact = text.replace(/\n+/g, " ↵ ").trimStart();
        if (card.textContent !== compact) card.textContent = compact;
      },
    );
  }

  onClick(".weaving .close", () => {
    closed = doc.frame?.strands[0]?.message;
    panel.hidden = true;
    doc.box.area.focus();
  });
  return { draw };
}
