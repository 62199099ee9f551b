// Placing a popover, and moving through a menu by keyboard.
import { focusedElement } from "./dom.js";

/** @param {HTMLElement} popover @param {Element | Range} anchor */
export function showBeside(popover, anchor) {
  popover.showPopover();
  const box = anchor.getBoundingClientRect();
  const fitsBelow = box.bottom + popover.offsetHeight + 8 < innerHeight;
  popover.style.top = `${Math.max(fitsBelow ? box.bottom + 4 : box.top - popover.offsetHeight - 4, 8)}px`;
  popover.style.left = `${Math.max(Math.min(box.left, innerWidth - popover.offsetWidth - 8), 8)}px`;
}

/** @param {KeyboardEvent} event @param {HTMLElement[]} items @param {() => void} close */
export function handleMenuKey(event, items, close) {
  const here = items.indexOf(focusedElement());
  const next = { ArrowDown: here + 1, ArrowUp: here - 1, Home: 0, End: -1 }[event.key];
  if (next !== undefined) items.at(next % items.length)?.focus();
  else if (event.key === "Escape" || event.key === "Tab") close();
  else return;
  event.preventDefault();
  event.stopPropagation();
}
