// The fields of one group of settings. What is typed applies at once, because each request carries the settings.
/** @import { Field } from "../shared/types.d.ts" */
/** @import { Widget } from "../shared/widget.js" */
/** @import { FieldSpec, FieldsServer } from "./types.d.ts" */
import { find, listen, make, say } from "../shared/dom.js";
import { findFields, readField, writeField } from "../shared/fields.js";
import { RETRY_MS, serialQueue } from "../shared/scheduling.js";
import { NO_ANSWER } from "../shared/widget.js";

/** @param {Widget<unknown>} widget @param {FieldSpec} spec */
function makeSetting({ clone }, { name, kind, label, help, example, range }) {
  const setting = Object.assign(clone(kind), { id: name });
  const parts = help.split("`").map((part, index) => (index % 2 ? make("code", {}, part) : part));
  const note = make("p", { className: "note", id: `${name}-help` }, ...parts);
  setting.append(note, make("p", { className: "problem", role: "status", hidden: true }));
  find("span", setting).textContent = label;
  for (const field of findFields("input, textarea", setting)) {
    Object.assign(field, { name, placeholder: example }, range);
    field.setAttribute("aria-describedby", note.id);
  }
  return setting;
}

/** @param {Field} field */
function typedValue(field) {
  if (!(field instanceof HTMLInputElement && ["number", "range"].includes(field.type))) return readField(field);
  return Number.isNaN(field.valueAsNumber) ? "" : field.valueAsNumber;
}

/** @param {Widget<FieldsServer>} widget @param {FieldSpec[]} specs */
export function start(widget, specs) {
  const { page, server } = widget;
  const fieldset = widget.find("fieldset");
  /** @type {Set<string>} */
  const unsaved = new Set();
  const enqueue = serialQueue();
  /** The field whose input event is being handled. @type {Field | null} */
  let typedIn = null;

  /** @param {string} name @param {string | null} [error] */
  function showError(name, error) {
    widget.find(`#${name}`).classList.toggle("invalid", Boolean(error));
    say(widget.find(`#${name} .problem`), error);
  }

  /** @param {string[]} names */
  function draw(names) {
    for (const field of findFields("[name]", fieldset)) {
      if (field === typedIn || !names.includes(field.name)) continue;
      writeField(field, page.settings[field.name]);
      if (!typedIn) showError(field.name, null);
    }
    fieldset.disabled = !("preset" in page.settings);
  }

  let retry = 0;
  const save = () =>
    enqueue(async () => {
      for (const name of [...unsaved]) {
        unsaved.delete(name);
        const { error } = await server.remember({ name, value: page.settings[name] });
        if (error === NO_ANSWER) unsaved.add(name);
        else showError(name, error);
      }
      clearTimeout(retry);
      if (unsaved.size) retry = setTimeout(save, RETRY_MS);
    });

  listen(fieldset, "input", ({ target }) => {
    const field = /** @type {Field} */ (target);
    typedIn = field;
    page.changeSettings({ [field.name]: typedValue(field) });
    typedIn = null;
    unsaved.add(field.name);
    save();
  });
  fieldset.append(...specs.map((spec) => makeSetting(widget, spec)));
  draw(Object.keys(page.settings));
  page.on("settings", draw);
  page.on("saving-settings", (saves) => saves.push(save()));
}
