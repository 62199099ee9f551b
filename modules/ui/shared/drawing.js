// Small things that several widgets draw.
import { childrenOf, find, findAll, findOptional, make } from "./dom.js";

/** A count with its noun: "1 token", "2,000 tokens". @param {number} count @param {string} noun */
export const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

/** Join the parts that are not empty with dots. @param {unknown[]} parts */
export const dotted = (parts) => parts.filter(Boolean).join(" · ");

/**
 * Draw a picture, or else the name's initial.
 * @param {HTMLElement} place @param {string} name @param {string | null} [picture]
 */
export function drawAvatar(place, name, picture) {
  const hue = [...name].reduce((sum, letter) => (sum * 31 + (letter.codePointAt(0) ?? 0)) % 360, 7);
  place.style.setProperty("--hue", String(hue));
  place.dataset.initial = [...name.trim()][0]?.toUpperCase() ?? "";
  if (!picture) place.replaceChildren();
  else if (findOptional("img", place)?.getAttribute("src") !== picture) {
    place.replaceChildren(make("img", { src: picture, alt: "", onerror: () => place.replaceChildren() }));
  }
}

/**
 * Point the arrows of a `.versions` control at the versions before and after a message.
 * @param {HTMLElement} control @param {(number | null)[]} versions @param {number | null} message
 */
export function drawVersions(control, versions, message) {
  const index = versions.indexOf(message);
  control.hidden = versions.length < 2;
  find(".place", control).textContent = `${index + 1}/${versions.length}`;
  for (const arrow of findAll("button[data-step]", control)) {
    arrow.value = String(versions[index + Number(arrow.dataset.step)] ?? "");
    arrow.disabled = !arrow.value;
  }
}

/**
 * Give a list exactly `count` children, keeping those that it has, and return them.
 * @param {HTMLElement} list @param {number} count @param {(index: number) => HTMLElement} create
 */
export function resizeList(list, count, create) {
  for (const child of childrenOf(list).slice(count)) child.remove();
  while (list.children.length < count) list.append(create(list.children.length));
  return childrenOf(list);
}

/** Draw HTML that the server has sanitised. @param {HTMLElement} place @param {string} html */
export function drawHtml(place, html) {
  const { content } = make("template", { innerHTML: html });
  for (const link of findAll("a", content)) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  patch(place, content);
}

/**
 * Change only the nodes that differ, so that streaming keeps a selection.
 * @param {ParentNode} old @param {Node} fresh
 */
function patch(old, fresh) {
  const wanted = [...fresh.childNodes];
  for (const node of [...old.childNodes].slice(wanted.length)) node.remove();
  wanted.forEach((node, index) => {
    const current = old.childNodes[index];
    if (!current) old.append(node);
    else if (current.isEqualNode(node)) return;
    else if (current instanceof Text && node instanceof Text && node.data.startsWith(current.data)) {
      current.appendData(node.data.slice(current.length));
    } else if (current instanceof Element && current.cloneNode().isEqualNode(node.cloneNode())) patch(current, node);
    else current.replaceWith(node);
  });
}
