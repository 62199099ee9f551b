// "Show prompt": the text that the model would get now, and what fills its context.
/** @import { Widget } from "../shared/widget.js" */
/** @import { Chat } from "./chat.js" */
/** @import { ChatServer, Preview } from "./types.d.ts" */
import { find, make } from "../shared/dom.js";
import { counted } from "../shared/drawing.js";
import { copy } from "../transfers.js";

/** @param {HTMLElement} dialog @param {Preview} preview */
function drawBar(dialog, { parts, tokens, reply_tokens, cached_tokens, limit }) {
  const width = (/** @type {number} */ count) => `${(100 * count) / Math.max(limit ?? 0, tokens + reply_tokens)}%`;
  const segments = [];
  const legend = [];
  for (const [index, [name, count]] of Object.entries({ ...parts, "Room for the reply": reply_tokens }).entries()) {
    if (!count) continue;
    const segment = make("span", { className: `part-${index}` });
    segment.style.width = width(count);
    segments.push(segment);
    legend.push(make("li", { className: segment.className }, `${name} ${count.toLocaleString()}`));
  }
  if (cached_tokens !== null) {
    legend.push(make("li", { className: "cached" }, `Already cached ${cached_tokens.toLocaleString()}`));
  }
  find(".bar", dialog).replaceChildren(...segments);
  find(".bar.thin span", dialog).style.width = width(cached_tokens ?? 0);
  find(".legend", dialog).replaceChildren(...legend);
}

/** @param {HTMLElement} dialog @param {Preview} preview */
function drawPreview(dialog, preview) {
  const { tokens, limit, dropped_messages, dropped_examples, lore, dropped_lore } = preview;
  const isRemote = preview.cached_tokens === null;
  const context = limit ? `, in a context of ${limit.toLocaleString()}` : "";
  find(".total", dialog).textContent = `${isRemote ? "About " : ""}${counted(tokens, "token")}${context}`;
  drawBar(dialog, preview);
  const remarks = [
    dropped_messages && `Left out to fit the context: the oldest ${counted(dropped_messages, "message")}.`,
    dropped_examples && "Left out to fit the context: the example dialogue.",
    lore.length && `Lore in use: ${lore.join("; ")}.`,
    dropped_lore.length && `Left out to fit the lore budget: ${dropped_lore.join("; ")}.`,
    isRemote && "This is what the model's server is sent.",
  ];
  find(".remarks", dialog).replaceChildren(...remarks.flatMap((remark) => (remark ? make("li", {}, remark) : [])));
  find("pre mark", dialog).textContent = preview.cached_text;
  find("pre span", dialog).textContent = preview.new_text;
}

/** @param {Widget<ChatServer>} widget @param {Chat} chat */
export function startPreview(widget, chat) {
  const { page, server, onClick } = widget;
  const dialog = widget.find("dialog.preview");
  onClick(".show-prompt", async () => {
    await page.saveOptions();
    const preview = await server.preview({ chat: chat.id, ...chat.composer.question, settings: page.settings });
    chat.mode.showProblem(preview.error);
    if (preview.error) return;
    drawPreview(dialog, preview);
    dialog.showModal();
  });
  onClick(".preview .copy", () => copy(page, find("pre", dialog).textContent));
  onClick(".preview .close", () => dialog.close());
}
