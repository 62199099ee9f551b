/** @import { Widget } from "../shared/widget.js" */
/** @import { Entry, EntryEdits, Loaded } from "./types.d.ts" */
import { find, findAll, findOptional, listen } from "../shared/dom.js";
import { drawAvatar } from "../shared/drawing.js";
import { findFields, readField, writeField } from "../shared/fields.js";
import { onFiles } from "../transfers.js";

const NEW_ENTRY = {
  lines: { keys: "", secondary_keys: "" },
  content: "",
  position: 1,
  depth: 4,
  insertion_order: 100,
  enabled: true,
  whole_words: true,
};

/** The editor's fields for one file. It tells which of them the user has changed. */
export class FileForm {
  /** The picture that the user has chosen. @type {File | null} */
  picture = null;
  /** @type {WeakMap<Element, EntryEdits>} */
  #entryEdits = new WeakMap();
  #initial;
  #clone;

  /** @param {Widget<unknown>} widget @param {string} kind @param {Loaded} loaded */
  constructor({ clone }, kind, loaded) {
    const { fields } = loaded;
    this.#clone = clone;
    this.element = clone(kind);
    for (const field of findFields("[name]", this.element)) writeField(field, fields[field.name]);
    for (const text of fields.alternate_greetings ?? []) this.#addGreeting(text);
    for (const [index, entry] of fields.entries?.entries() ?? []) this.#addEntry(entry, index);
    if (kind === "character") {
      this.#offerLorebooks(loaded);
      this.#offerPicture(fields.name ?? "", fields.picture);
    }
    this.#initial = this.values;
    listen(this.element, "click", ({ target }) => {
      if (target.matches(".add-greeting")) this.#addGreeting("").focus();
      if (target.matches(".add-entry")) this.#addEntry(NEW_ENTRY);
    });
  }

  get values() {
    const { element } = this;
    /** @type {Record<string, string | string[] | EntryEdits[]>} */
    const values = Object.fromEntries(findFields("[name]", element).map((field) => [field.name, field.value]));
    if (findOptional(".greetings", element)) {
      values.alternate_greetings = findAll(".greetings textarea", element).map((area) => area.value);
    }
    if (findOptional(".entries", element)) {
      values.entries = findAll(".entry", element).map((details) => ({ ...this.#entryEdits.get(details) }));
    }
    return values;
  }

  get changes() {
    const changed = Object.entries(this.values).filter(
      ([name, value]) => JSON.stringify(value) !== JSON.stringify(this.#initial[name]),
    );
    return Object.fromEntries(changed);
  }

  get isDirty() {
    return Boolean(Object.keys(this.changes).length || this.picture);
  }

  /** @param {string} text */
  #addGreeting(text) {
    const label = find(".greetings", this.element).appendChild(this.#clone("greeting"));
    return Object.assign(find("textarea", label), { value: text });
  }

  /**
   * Add a folded entry. A lorebook can have thousands, so each gets its fields only when it is first opened.
   * @param {Entry} entry @param {number} [index] A new entry has none.
   */
  #addEntry(entry, index) {
    const details = this.#clone("entry");
    /** @type {EntryEdits} */
    const edits = index === undefined ? {} : { index };
    const drawSummary = () => {
      find("summary", details).textContent = String(entry.comment || (edits.keys ?? entry.lines.keys) || "Entry");
    };
    const addFields = () => {
      if (findOptional("fieldset", details)) return;
      details.append(this.#clone("entry-fields"));
      for (const field of findFields("[data-field]", details)) {
        const name = String(field.dataset.field);
        writeField(field, entry.lines[name] ?? entry[name]);
        if (field instanceof HTMLSelectElement && field.selectedIndex < 0) writeField(field, NEW_ENTRY.position);
        field.oninput = () => {
          edits[name] = readField(field);
          drawSummary();
        };
      }
      find("fieldset", details).disabled = details.matches(".replaced");
      find(".remove-entry", details).onclick = () => {
        details.remove();
        find(".add-entry", this.element).focus();
      };
    };
    this.#entryEdits.set(details, edits);
    listen(details, "toggle", addFields);
    find(".entries", this.element).append(details);
    drawSummary();
    if (index !== undefined) return;
    addFields();
    details.toggleAttribute("open", true);
    find("input", details).focus();
  }

  /** A link to a missing lorebook stays in the list, so that it can be seen and removed. @param {Loaded} loaded */
  #offerLorebooks({ fields, worlds, replaced }) {
    const [select, entries] = [find("select[name=world]", this.element), findAll(".entry", this.element)];
    const linked = fields.world ?? "";
    const isLinked = (/** @type {string} */ name) => name.toLowerCase() === linked.toLowerCase();
    const dimReplaced = () => {
      const isReplacing = select.value === linked && replaced.length > 0;
      find(".copies", this.element).hidden = !isReplacing;
      for (const index of replaced) {
        entries[index].classList.toggle("replaced", isReplacing);
        findOptional("fieldset", entries[index])?.toggleAttribute("disabled", isReplacing);
      }
    };
    select.append(...worlds.map((name) => new Option(name, isLinked(name) ? linked : name)));
    if (linked && !worlds.some(isLinked)) select.append(new Option(`${linked} (not here)`, linked));
    select.value = linked;
    select.onchange = dimReplaced;
    dimReplaced();
  }

  /** @param {string} name @param {string | null} [picture] */
  #offerPicture(name, picture) {
    const avatar = find(".avatar", this.element);
    drawAvatar(avatar, name, picture);
    onFiles(find(".portrait", this.element), find(".identity", this.element), ([file]) => {
      this.picture = file;
      drawAvatar(avatar, name, URL.createObjectURL(file));
    });
  }
}
