// The Characters tab: a gallery of one kind of file at a time.
/** @import { Commands } from "../shared/types.d.ts" */
/** @import { Widget } from "../shared/widget.js" */
/** @import { LibraryServer } from "./types.d.ts" */
import { childrenOf, find as findIn, ignoreSecondClicks, listen, onVisible, say } from "../shared/dom.js";
import { onFiles } from "../transfers.js";
import { editorDialog } from "./editor.js";
import { tileMaker } from "./tiles.js";

/** @param {Widget<LibraryServer>} widget */
export function start(widget) {
  const { page, server, find, findAll, findOptional } = widget;
  const [filter, tiles] = [find(".search input"), find(".tiles")];
  const kindButtons = new Map(findAll(".kinds button").map((button) => [String(button.dataset.kind), button]));
  const edit = editorDialog(widget);
  const makeTiles = tileMaker(widget, edit);
  let kind = "character";

  function applyFilter() {
    const wanted = filter.value.trim().toLowerCase();
    for (const tile of childrenOf(tiles))
      tile.hidden = !findIn(".title", tile).textContent.toLowerCase().includes(wanted);
    const nothing = tiles.children.length
      ? "No name has those letters."
      : `You have no ${kind}s yet. Make a new one, or import yours.`;
    say(find(".library .empty"), findOptional(".tile:not([hidden])") ? null : nothing);
  }

  async function refresh() {
    const wanted = kind;
    for (const [each, button] of kindButtons) button.ariaPressed = String(each === kind);
    find(".hint").textContent = kindButtons.get(kind)?.dataset.hint ?? "";
    const { items, error } = await server.listing({ kind });
    if (kind !== wanted) return;
    say(find(".library > .problem"), error);
    if (error) return;
    const focused = childrenOf(tiles).find((tile) => tile.contains(document.activeElement))?.dataset.name;
    tiles.dataset.of = kind;
    tiles.replaceChildren(...makeTiles(kind, items));
    applyFilter();
    const successor = childrenOf(tiles).find((tile) => tile.dataset.name === focused);
    if (successor) findIn(".open", successor).focus();
  }

  /** @param {string} wanted */
  function showKind(wanted) {
    kind = wanted;
    filter.value = "";
    find(".shelf").scrollTop = 0;
    return refresh();
  }

  /** @param {Commands["library"]} command */
  async function runCommand(command) {
    await showKind(command.kind);
    if (command.edit) edit(kind, command.edit);
    else kindButtons.get(kind)?.focus();
  }

  for (const [each, button] of kindButtons) listen(button, "click", () => showKind(each));
  ignoreSecondClicks(widget.element);
  listen(filter, "input", applyFilter);
  widget.onClick(".new", () => edit(kind, {}));
  onFiles(find(".import"), find(".library"), (files) => page.emit("import", files));
  page.on("files", (imported) => (imported && kindButtons.has(imported) ? showKind(imported) : refresh()));
  page.onCommand("library", runCommand, refresh);
  onVisible(find(".library"), refresh); // for files that were put in the folder meanwhile
}
