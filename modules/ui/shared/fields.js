// Reading and writing form fields.
/** @import { Field, FieldValue } from "./types.d.ts" */
import { make } from "./dom.js";

/** @param {string} selector @param {ParentNode} within @returns {Field[]} */
export const findFields = (selector, within) => /** @type {Field[]} */ ([...within.querySelectorAll(selector)]);

/** @param {HTMLFormElement} form @param {string} name */
export const fieldNamed = (form, name) => /** @type {Field} */ (form.elements.namedItem(name));

/** @param {Field} field */
export const readField = (field) => ("checked" in field && field.type === "checkbox" ? field.checked : field.value);

/** @param {Field} field @param {unknown} value */
export function writeField(field, value) {
  if ("checked" in field && field.type === "checkbox") field.checked = Boolean(value);
  else field.value = String(value ?? "");
}

/**
 * Labelled checkboxes, one for each distinct value.
 * @param {string} name @param {string[]} values @param {string[]} ticked
 */
export function checkboxes(name, values, ticked) {
  return [...new Set(values)].map((value) => {
    const box = make("input", { type: "checkbox", name, value, checked: ticked.includes(value) });
    return make("label", { className: "check" }, box, value);
  });
}

/** @param {ParentNode} within */
export const tickedValues = (within) => findFields("input:checked", within).map((box) => box.value);

/** Insert text as if it were typed, so that undo takes it back. @param {HTMLElement} area @param {string} text */
export function typeInto(area, text) {
  area.focus();
  document.execCommand("insertText", false, text);
}
