// One dialog for a model's load options, for a path and for a server. It shows the fields that it is given values for.
/** @import { Widget } from "../shared/widget.js" */
/** @import { ModelsState } from "./state.js" */
/** @import { ModelsServer, OptionValues } from "./types.d.ts" */
import { find, findAll, listen, make } from "../shared/dom.js";
import { checkboxes, fieldNamed, readField, tickedValues, writeField } from "../shared/fields.js";

const DRAFT_KINDS = ["transformers", "rwkv", "gguf"];

/**
 * Run the dialog. Returns a function that opens it for a model.
 * @param {Widget<ModelsServer>} widget @param {ModelsState} models
 * @param {string} fields The HTML of the load options' fields, from form.py.
 */
export function optionsDialog(widget, models, fields) {
  const { server, onClick } = widget;
  const dialog = widget.find("dialog.options");
  find(".sheet", dialog).insertAdjacentHTML("beforeend", fields);
  const [form, problem, loras] = [find("form", dialog), find(".problem", dialog), find(".loras", dialog)];
  /** @type {{name: string | null, options: string[], seen?: number}} */
  let editing;

  /** @param {string} title @param {string} verb @param {string | null} name @param {OptionValues} values */
  function show(title, verb, name, values) {
    editing = { name, options: Object.keys(values), seen: models.status?.switches };
    find("h2", dialog).textContent = title;
    find(".primary", dialog).textContent = verb;
    models.showError(problem, null);
    const ticked = values.lora ?? [];
    loras.replaceChildren(
      ...checkboxes("lora", [...ticked, ...models.listing.adapters.map((each) => each.name)], ticked),
    );
    for (const place of findAll("[data-option]", dialog)) {
      const option = String(place.dataset.option);
      place.hidden = !(option in values) || (option === "lora" && !loras.children.length);
      if (option === "lora") continue;
      fieldNamed(form, option).disabled = !(option in values);
      writeField(fieldNamed(form, option), values[option]);
    }
    dialog.showModal();
    find(".sheet :is(input, select):enabled", dialog).focus();
  }

  /** @param {string} option */
  const read = (option) => (option === "lora" ? tickedValues(loras) : readField(fieldNamed(form, option)));

  listen(form, "submit", async (event) => {
    event.preventDefault();
    const sent = editing;
    const { path, url, ...changes } = Object.fromEntries(sent.options.map((option) => [option, read(option)]));
    if (!changes.remote_key) delete changes.remote_key;
    const address = String(url).includes("://") ? url : `http://${String(url).trim()}`;
    const { error } = await server.load({ name: sent.name ?? String(path ?? address), changes, seen: sent.seen });
    if (sent === editing) error ? models.showError(problem, error) : dialog.close();
    if (!error) models.watchSwitch();
  });
  listen(dialog, "input", () => models.showError(problem, null));
  onClick("dialog .close", () => dialog.close());
  onClick(".open-path", () => show("Open a path", "Load", null, { path: "" }));
  onClick(".connect", () =>
    show("Connect to a server", "Connect", null, { url: "", remote_model: "", remote_key: "" }),
  );
  return async (/** @type {string} */ name) => {
    const { title, values, draft, error } = await server.options({ name });
    if (error) return models.showRefusal(error);
    const others = models.listing.models.filter((model) => model.name !== name && DRAFT_KINDS.includes(model.kind));
    const drafts = new Set(["none", ...(draft ? [draft] : []), ...others.map((model) => model.name)]);
    find("datalist", dialog).replaceChildren(...[...drafts].map((value) => make("option", { value })));
    show(title, "remote_key" in values ? "Connect" : "Load", name, values);
  };
}
