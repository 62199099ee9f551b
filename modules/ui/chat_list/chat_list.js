// The left sidebar: the chats, or the documents of the tab that is shown.
/** @import { Widget } from "../shared/widget.js" */
/** @import { ChatListServer, Listing, Row } from "./types.d.ts" */
import { labelSidebar, openSidebar } from "../gradio_adapter/layout.js";
import { focusSoon, ignoreSecondClicks, listen, make } from "../shared/dom.js";
import { debounced, Latest } from "../shared/scheduling.js";
import { onFiles } from "../transfers.js";
import { listedNoun, rowDrawer } from "./rows.js";

const PAGE = 100;
const DAY = 24 * 3600;

/** The heading under which a row is listed. @param {Row} row */
function period({ pinned, updated }) {
  const days = (new Date().setHours(24, 0, 0, 0) / 1000 - updated) / DAY;
  if (pinned) return "Pinned";
  return days < 1 ? "Today" : days < 2 ? "Yesterday" : days < 8 ? "Last 7 days" : "Older";
}

/** Word the controls for chats or for documents. @param {Widget<unknown>} widget */
function drawLabels({ page, find, findAll }) {
  const noun = listedNoun(page);
  const title = noun === "chat" ? "Chats" : "Documents";
  for (const part of findAll("[data-text]")) part.textContent = String(part.dataset.text).replace("#", noun);
  find(".search input").ariaLabel = `Search ${noun}s`;
  find("nav").ariaLabel = title;
  labelSidebar("chats", title);
  find(".browse").hidden = noun !== "chat";
  find("input[type=file]").accept = noun === "chat" ? ".json,.jsonl" : ".txt,.md,text/*";
}

/**
 * Ctrl+K goes to the search field, and the arrow keys go from there through the rows.
 * @param {Widget<unknown>} widget
 */
function handleKeys({ find, findAll }) {
  const search = find(".search input");
  listen(find("nav"), "keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const stops = [search, ...findAll(".rows .open")];
    if (!step || !stops.includes(event.target)) return;
    event.preventDefault();
    stops[stops.indexOf(event.target) + step]?.focus();
  });
  listen(document, "keydown", async (event) => {
    if (!(event.ctrlKey || event.metaKey) || event.key !== "k") return;
    event.preventDefault();
    openSidebar("chats");
    await focusSoon(search);
    search.select();
  });
}

/** @param {Widget<ChatListServer>} widget */
export function start(widget) {
  const { page, server, find, findAll, findOptional, onClick } = widget;
  const search = find(".search input");
  const drawRow = rowDrawer(widget, refresh);
  const listings = new Latest();
  let count = PAGE;
  let drawnJson = "";
  let drawnKind = page.kind;

  function markOpenRow() {
    for (const row of findAll(".rows .chat")) {
      row.ariaCurrent = Number(row.dataset.id) === page.conversation ? "true" : null;
    }
  }

  /** @param {Listing} listing */
  function draw({ chats, more, deleted = [], days }) {
    const isSearch = Boolean(search.value.trim());
    const focused = findAll(".chat").find((row) => row.contains(document.activeElement))?.dataset.id;
    const rows = chats.flatMap((chat, index) => {
      const isFirst = !isSearch && (!index || period(chats[index - 1]) !== period(chat));
      return [...(isFirst ? [make("li", { className: "period" }, period(chat))] : []), drawRow(chat)];
    });
    find(".rows").replaceChildren(...rows);
    find(".nothing").hidden = chats.length > 0 || !isSearch;
    find(".more").hidden = !more;
    find(".more").textContent = isSearch ? "Show more results" : `Show older ${listedNoun(page)}s`;
    find(".deleted").hidden = !deleted.length;
    find(".deleted .note").textContent = `Kept for ${days} days. Open one to bring it back.`;
    find(".deleted ul").replaceChildren(...deleted.map((chat) => drawRow(chat, true)));
    markOpenRow();
    if (focused) findOptional(`.rows [data-id="${focused}"] .open`)?.focus();
  }

  async function refresh() {
    const isLatest = listings.begin();
    const listing = await server.listing({ kind: page.kind, query: search.value, count });
    const isRenaming = findOptional(".rows input");
    if (!isLatest() || listing.error || JSON.stringify(listing) === drawnJson || isRenaming) return;
    drawnJson = JSON.stringify(listing);
    draw(listing);
  }

  ignoreSecondClicks(widget.element);
  handleKeys(widget);
  onClick(".new", () => page.openTab(page.kind, { is_new: true }));
  onClick(".browse", () => page.openTab("library", { kind: "character" }));
  onClick(".more", () => {
    count += PAGE;
    refresh();
  });
  listen(search, "input", debounced(refresh, 120));
  listen(search, "keydown", ({ key }) => key === "Enter" && refresh().then(() => findOptional(".rows .open")?.click()));
  onFiles(find(".import"), find("nav"), (files) =>
    page.kind === "chat" ? page.emit("import", files) : page.openTab(page.kind, { files }),
  );
  page.on("conversation", () => {
    if (drawnKind !== page.kind) {
      [drawnJson, drawnKind] = ["", page.kind];
      find(".rows").replaceChildren();
    }
    drawLabels(widget);
    markOpenRow();
    refresh();
  });
  page.on(["chats", "files"], refresh);
  listen(window, "focus", refresh);
  drawLabels(widget);
  refresh();
}
