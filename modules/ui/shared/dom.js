// Finding, making and listening to elements.
/** @import { Found } from "./types.d.ts" */

/** The first match, or null. @type {<S extends string>(selector: S, within: ParentNode) => Found<S> | null} */
export const findOptional = (selector, within) =>
  /** @type {Found<typeof selector>} */ (within.querySelector(selector));

/** The first match, which must exist. @type {<S extends string>(selector: S, within: ParentNode) => Found<S>} */
export const find = (selector, within) => {
  const found = findOptional(selector, within);
  if (!found) throw new Error(`No element matches ${selector}`);
  return found;
};

/** @type {<S extends string>(selector: S, within: ParentNode) => Found<S>[]} */
export const findAll = (selector, within) =>
  /** @type {Found<typeof selector>[]} */ ([...within.querySelectorAll(selector)]);

/** @param {Element} parent */
export const childrenOf = (parent) => /** @type {HTMLElement[]} */ ([...parent.children]);

export const focusedElement = () => /** @type {HTMLElement} */ (document.activeElement);

/**
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag @param {Partial<HTMLElementTagNameMap[T]>} [properties] @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[T]}
 */
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** @template {HTMLElement} E @param {string} icon @param {E} element */
export function withIcon(icon, element) {
  element.dataset.icon = icon;
  return element;
}

/**
 * Add an event listener, whose event is typed as having an element for its target.
 * @template {keyof HTMLElementEventMap} T
 * @param {EventTarget} zone @param {T} type
 * @param {(event: HTMLElementEventMap[T] & {target: HTMLElement}) => unknown} handle
 * @param {AddEventListenerOptions} [options]
 */
export function listen(zone, type, handle, options) {
  zone.addEventListener(type, /** @type {EventListener} */ (/** @type {unknown} */ (handle)), options);
}

/** Show a text in an element, or hide the element. @param {HTMLElement} place @param {string | null} [text] */
export function say(place, text) {
  place.textContent = text ?? "";
  place.hidden = !text;
}

/**
 * Ignore the second click of a double click, which would repeat an action, or press a button that has just moved there.
 * @param {HTMLElement} zone
 */
export function ignoreSecondClicks(zone) {
  /** @param {MouseEvent & {target: HTMLElement}} event */
  const ignore = (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  listen(zone, "click", ignore, { capture: true });
}

/** @param {Element} element @param {() => unknown} handle @param {IntersectionObserverInit} [options] */
export function onVisible(element, handle, options) {
  new IntersectionObserver((entries) => entries.at(-1)?.isIntersecting && handle(), options).observe(element);
}

/** Ask before the user leaves the page, while `isUnsaved` says so. @param {() => unknown} isUnsaved */
export function confirmLeaving(isUnsaved) {
  window.addEventListener("beforeunload", (event) => isUnsaved() && event.preventDefault());
}

/** Focus an element, unless that would bring up a touch screen's keyboard. @param {HTMLElement} element */
export function focusUnlessTouch(element) {
  if (matchMedia("(hover: hover)").matches) element.focus({ preventScroll: true });
}

/** Focus a field in a sidebar that may still be opening. @param {HTMLElement} field */
export async function focusSoon(field) {
  for (let frames = 0; frames < 30 && document.activeElement !== field; frames++) {
    await new Promise(requestAnimationFrame);
    field.focus();
  }
}

/** @param {Element} scroller */
export const distanceToBottom = (scroller) => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

/** @param {Element} scroller */
export const isNearBottom = (scroller, slack = 0) => distanceToBottom(scroller) < 48 + slack;

/** @param {Element} scroller */
export function scrollToBottom(scroller) {
  scroller.scrollTop = scroller.scrollHeight;
}

/**
 * Make a change, and scroll to the new bottom if the reader was at the old one.
 * @template T @param {Element} scroller @param {() => T} change
 */
export function keepingBottom(scroller, change) {
  const wasAtBottom = isNearBottom(scroller);
  const result = change();
  if (wasAtBottom) scrollToBottom(scroller);
  return result;
}
