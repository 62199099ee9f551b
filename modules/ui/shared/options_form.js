/** @import { Field, OptionChange, Options, OptionsServer } from "./types.d.ts" */
/** @import { Widget } from "./widget.js" */
import { confirmLeaving, listen, make } from "./dom.js";
import { checkboxes, fieldNamed, readField, tickedValues, writeField } from "./fields.js";
import { debounced, serialQueue } from "./scheduling.js";
import { NO_ANSWER } from "./widget.js";

/**
 * Run a form of the open chat's or document's options, which saves each field as it changes.
 * @template {Options} T
 * @param {Widget<OptionsServer<T>>} widget
 * @param {() => number | null} opened Returns the chat or document.
 * @param {(options: T) => void} prepare Called before the values are set, to fill the lists to choose from.
 * @returns {() => Promise<void>} A function that loads the options again.
 */
export function optionsForm({ page, server, find, findAll }, opened, prepare) {
  const form = find("form");
  /** @type {Map<Field, OptionChange>} */
  const unsaved = new Map();
  const enqueue = serialQueue();
  /** @type {(T & {conversation: number}) | null} */
  let loaded = null;

  /** @param {boolean} isLocked */
  function lock(isLocked) {
    for (const field of form.elements) field.toggleAttribute("disabled", isLocked);
  }

  /** @param {T} options */
  function draw(options) {
    const { lorebooks, ...values } = options.values;
    for (const problem of findAll(".problem")) problem.remove();
    prepare(options);
    find(".books").replaceChildren(...checkboxes("lorebooks", [...options.choices.lorebook, ...lorebooks], lorebooks));
    for (const [name, value] of Object.entries(values)) writeField(fieldNamed(form, name), value);
  }

  async function refresh() {
    const conversation = opened();
    if (conversation !== loaded?.conversation) lock(true); // what is typed now would go to the wrong conversation
    await save();
    if (!conversation) return;
    const answer = await server.options({ conversation });
    if (answer.error || conversation !== opened()) return;
    lock(false);
    if (unsaved.size && conversation === loaded?.conversation) return;
    if (JSON.stringify(loaded) === JSON.stringify({ ...answer, conversation })) return;
    loaded = { ...answer, conversation };
    draw(loaded);
  }

  /** @param {Field} field @param {string} [error] */
  function showError(field, error) {
    const place = field.closest("fieldset") ?? field.closest("label");
    if (place?.nextElementSibling?.matches(".problem")) place.nextElementSibling.remove();
    if (error) place?.after(make("p", { className: "problem", role: "alert" }, error));
  }

  /** Save the changed fields. Returns whether the server answered for all of them. */
  function save() {
    return enqueue(async () => {
      for (const [field, change] of [...unsaved]) {
        const { error } = await server.choose(change);
        showError(field, error);
        if (error === NO_ANSWER) return false;
        if (unsaved.get(field) === change) unsaved.delete(field);
        if (error) continue;
        if (loaded && loaded.conversation === change.conversation) {
          loaded.values[change.name] = change.lorebook ? tickedValues(find(".books")) : change.value;
        }
        page.emit("options");
      }
      return true;
    });
  }

  const saveSoon = debounced(save, 400);
  listen(form, "input", ({ target }) => {
    if (!loaded) return;
    const field = /** @type {Field} */ (target);
    const value = field.type === "number" ? field.value || 0 : readField(field);
    const lorebook = field.name === "lorebooks" ? field.value : undefined;
    unsaved.set(field, { conversation: loaded.conversation, name: field.name, value, lorebook });
    saveSoon();
  });
  listen(form, "change", save);
  listen(form, "submit", (event) => event.preventDefault());
  for (const button of findAll("[data-manage]")) {
    listen(button, "click", () => page.openTab("library", { kind: String(button.dataset.manage) }));
  }
  page.on("saving-options", (saves) => saves.push(save()));
  page.on(["conversation", "files", "model"], refresh);
  listen(window, "focus", refresh);
  confirmLeaving(() => unsaved.size);
  refresh();
  return refresh;
}
