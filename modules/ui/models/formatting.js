// What the Model tab's parts draw alike.
import { childrenOf, say } from "../shared/dom.js";

/** @param {number} bytes */
export function formatBytes(bytes) {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(1)} GB`;
  return bytes >= 1e6 ? `${Math.round(bytes / 1e6)} MB` : `${Math.round(bytes / 1e3)} kB`;
}

/**
 * Like `say`, but only if the text differs: writing it again would end a selection, and repeat an alert.
 * @param {HTMLElement} place @param {string | false | null} [text]
 */
export function update(place, text) {
  if (place.textContent !== (text || "") || place.hidden === Boolean(text)) say(place, text || null);
}

/**
 * Draw a list, keeping each item's row from one poll to the next, so that no click, focus or open menu is lost.
 * @template {{name: string}} T
 * @param {HTMLElement} list @param {T[]} items @param {() => HTMLElement} create
 * @param {(row: HTMLElement, item: T) => void} draw
 */
export function drawRows(list, items, create, draw) {
  const rows = new Map(childrenOf(list).map((row) => [row.dataset.name, row]));
  for (const [name, row] of rows) if (!items.some((item) => item.name === name)) row.remove();
  items.forEach((item, index) => {
    const row = rows.get(item.name) ?? create();
    row.dataset.name = item.name;
    if (list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
    draw(row, item);
  });
}
