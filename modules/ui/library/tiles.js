// A file's tile in the gallery, and what its menu does.
/** @import { EditCommand, MenuItem } from "../shared/types.d.ts" */
/** @import { Widget } from "../shared/widget.js" */
/** @import { Item, LibraryFile, LibraryServer } from "./types.d.ts" */
import { find, say } from "../shared/dom.js";
import { drawAvatar } from "../shared/drawing.js";
import { download } from "../transfers.js";

const CARD_FORMATS = { PNG: ".png", JSON: ".json", CHARX: ".charx" };

/**
 * A character or a persona goes by its own name, not its file's.
 * @param {HTMLElement} tile @param {string} title @param {string | null} picture
 */
function drawTitle(tile, title, picture) {
  find(".title", tile).textContent = title;
  find(".open", tile).ariaLabel = `${tile.dataset.kind === "character" ? "Chat with" : "Edit"} ${title}`;
  find(".options", tile).ariaLabel = `Options for ${title}`;
  drawAvatar(find(".avatar", tile), title, picture);
}

/**
 * Return a function that makes the tiles of a listing. Each tile fetches its summary when it comes into view.
 * @param {Widget<LibraryServer>} widget @param {(kind: string, command: EditCommand) => unknown} edit
 * @returns {(kind: string, items: Item[]) => HTMLElement[]}
 */
export function tileMaker(widget, edit) {
  const { page, server } = widget;
  const observer = new IntersectionObserver(
    (entries) => {
      for (const { isIntersecting, target } of entries)
        if (isIntersecting) summarise(/** @type {HTMLElement} */ (target));
    },
    { root: widget.find(".shelf"), rootMargin: "300px" },
  );

  /** @param {HTMLElement} tile */
  async function summarise(tile) {
    observer.unobserve(tile);
    const { title, blurb, picture, error } = await server.summary(/** @type {LibraryFile} */ ({ ...tile.dataset }));
    tile.classList.toggle("broken", Boolean(error));
    find(".blurb", tile).textContent = tile.title = error ? error : blurb;
    if (title) drawTitle(tile, title, picture);
  }

  /** @param {LibraryFile} file @param {string} title */
  async function remove(file, title) {
    const { trash_id, error } = await server.remove(file);
    if (error) return say(widget.find(".library > .problem"), error);
    page.emit("files");
    widget.find(".search input").focus();
    page.notify(`Moved ${title} to the trash folder.`, async () => {
      const { error } = await server.restore({ ...file, trash_id });
      error ? page.notify(error) : page.emit("files");
    });
  }

  /** @param {LibraryFile} file @returns {MenuItem[]} */
  function exports(file) {
    if (file.kind !== "character") return [["Export", "download", () => download(page, "file", file)]];
    return Object.entries(CARD_FORMATS).map(([format, suffix]) => [
      `Export as ${format}`,
      "download",
      () => download(page, "card", { name: file.name, suffix }),
    ]);
  }

  /** @param {string} kind @param {Item} item */
  function makeTile(kind, { name, title, own }) {
    const [tile, file] = [widget.clone("tile"), { kind, name }];
    const options = find(".options", tile);
    Object.assign(tile.dataset, file);
    drawTitle(tile, title, null);
    find(".open", tile).onclick = () =>
      kind === "character" ? page.openTab("chat", { character: name }) : edit(kind, file);
    options.onclick = () =>
      page.openMenu(options, [
        ["Edit", "edit", () => edit(kind, file)],
        ...exports(file),
        own && ["Delete", "trash", () => remove(file, find(".title", tile).textContent)],
      ]);
    observer.observe(tile);
    return tile;
  }

  return (kind, items) => {
    observer.disconnect();
    return items.map((item) => makeTile(kind, item));
  };
}
