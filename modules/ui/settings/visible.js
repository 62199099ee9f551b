import { make } from "../shared/dom.js";

/** @type {Record<string, string>} */
const SIGNS = { " ": "␣", "\n": "↵", "\t": "⇥" };

/** Return nodes that show a text with a sign for each whitespace or control character. @param {string} text */
export function visible(text) {
  return text.split(/([\p{Z}\p{C}])/u).map((part, index) => {
    if (index % 2 === 0) return part;
    const code = `U+${part.codePointAt(0)?.toString(16).toUpperCase().padStart(4, "0")}`;
    return make("span", { className: "sign" }, SIGNS[part] ?? `‹${code}›`);
  });
}
