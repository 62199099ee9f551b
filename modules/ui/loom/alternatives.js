// The popover of a token's alternatives, and the pointer and keys that open it.
/** @import { Widget } from "../shared/widget.js" */
/** @import { LoomHost, LoomServer, TokenChoice, TokenPlace } from "./types.d.ts" */
import { find, findAll, findOptional, listen, make } from "../shared/dom.js";
import { handleMenuKey, showBeside } from "../shared/popovers.js";

/** @param {string} text */
const withSigns = (text) =>
  text
    .replace(/^ +| +$/g, (spaces) => "␣".repeat(spaces.length))
    .replaceAll("\n", "↵")
    .replaceAll("\t", "⇥");

/** @param {number | null} share */
const percent = (share) => (share === null ? "" : share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);

/** @param {TokenChoice} choice @param {boolean} isChosen @param {(() => void) | null} onclick */
function choiceButton({ id, text, kind, probability }, isChosen, onclick) {
  const button = make("button", { role: "menuitemradio", ariaChecked: String(isChosen), onclick });
  button.title = id < 0 ? "" : `Token ${id}`;
  button.disabled = !onclick || kind === "bytes";
  button.style.setProperty("--p", String(probability ?? 0));
  const label = kind === "end" ? "End of the reply" : withSigns(text);
  button.append(make("span", { className: kind }, label), make("small", {}, percent(probability)));
  return button;
}

/**
 * Return the index of the nearest token in the line above or below.
 * @param {Element[]} tokens @param {number} here @param {number} step
 */
function nearestInNextLine(tokens, here, step) {
  const { left, top, height } = tokens[here].getClientRects()[0];
  let best = { at: here, distance: Infinity };
  let lineTop;
  for (let at = here + step; tokens[at]; at += step) {
    const box = tokens[at].getClientRects()[0];
    if (Math.abs(box.top - top) < height / 2) continue;
    lineTop ??= box.top;
    if (Math.abs(box.top - lineTop) > height / 2) break;
    if (Math.abs(box.left - left) < best.distance) best = { at, distance: Math.abs(box.left - left) };
  }
  return best.at;
}

/**
 * Run the popover. Returns a function that opens it for a token, beside an anchor, on behalf of a focused element.
 * @param {Widget<LoomServer>} widget @param {LoomHost} host @param {(message: number) => unknown} showReceipt
 */
export function alternativesPopover(widget, host, showReceipt) {
  const popover = widget.find(".alternatives");
  /** The token that the arrow keys are at. @type {HTMLElement | undefined} */
  let pointed;
  /** What gets the focus back. @type {HTMLElement | null} */
  let opener = null;

  function close() {
    popover.hidePopover();
    opener?.focus({ preventScroll: true });
  }

  /** @param {() => unknown} action */
  const closing = (action) => () => {
    close();
    action();
  };

  /** @param {Element | Range} anchor @param {string} note @param {HTMLElement[]} buttons */
  function show(anchor, note, buttons) {
    find(".note", popover).textContent = note;
    find(".choices", popover).replaceChildren(...buttons);
    find(".row", popover).hidden = !buttons.length;
    showBeside(popover, anchor);
    (findOptional("[aria-checked=true]:enabled", popover) ?? findOptional(".choices :enabled", popover))?.focus();
  }

  /** @param {TokenPlace} token @param {Element | Range} anchor @param {HTMLElement | null} field */
  async function showAlternatives({ message, index }, anchor, field) {
    opener = field;
    const { chosen, top, error } = await widget.server.alternatives({ conversation: host.id, message, index });
    if (error) return widget.page.notify(error);
    const branch = (/** @type {number | null} */ rank) => closing(() => host.branchAt({ message, index, rank }));
    const isChosen = (/** @type {TokenChoice} */ choice) => choice.id === chosen.id && choice.text === chosen.text;
    const buttons = top.map((choice, rank) => choiceButton(choice, isChosen(choice), branch(rank)));
    if (!top.some(isChosen)) buttons.push(choiceButton(chosen, true, null));
    find(".anew", popover).onclick = branch(null);
    find(".its-receipt", popover).onclick = closing(() => showReceipt(message));
    show(anchor, "Pick a token to branch from here", buttons);
  }

  /** @param {HTMLElement} token */
  function pointAt(token) {
    pointed?.classList.remove("pointed");
    token.classList.add("pointed");
    pointed = token;
  }

  /** A token that was typed has no alternatives, and shows its ids. @param {HTMLElement} token */
  function openToken(token) {
    pointAt(token);
    opener = token.closest(".tokens");
    const [message, index] = token.dataset.token?.split(" ").map(Number) ?? [];
    if (message) showAlternatives({ message, index }, token, opener);
    else show(token, `${withSigns(token.textContent)}\nTyped, as token ${token.dataset.ids}`, []);
  }

  const root = widget.find(".mode");
  listen(root, "click", ({ target }) => target.matches(".token") && getSelection()?.isCollapsed && openToken(target));
  listen(root, "keydown", (event) => {
    if (!event.target.matches(".tokens") || event.shiftKey || event.ctrlKey || event.metaKey || event.altKey) return;
    const tokens = findAll(".token", event.target);
    const here = pointed ? tokens.indexOf(pointed) : -1;
    const current = tokens.at(here); // the last, if none is pointed at yet
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (current && step) {
      const isVertical = here >= 0 && /Up|Down/.test(event.key);
      const next =
        here < 0 ? current : (tokens[isVertical ? nearestInNextLine(tokens, here, step) : here + step] ?? current);
      popover.hidePopover();
      pointAt(next);
      next.scrollIntoView({ block: "nearest" });
    } else if (current && event.key === "Enter") openToken(current);
    else return;
    event.preventDefault();
  });
  listen(popover, "keydown", (event) => handleMenuKey(event, findAll("button:enabled", popover), close));
  return showAlternatives;
}
