// The lists of models and of LoRA adapters.
/** @import { MenuItems } from "../shared/types.d.ts" */
/** @import { Widget } from "../shared/widget.js" */
/** @import { ModelsState } from "./state.js" */
/** @import { Adapter, Model, Stored } from "./types.d.ts" */
import { childrenOf, find, listen } from "../shared/dom.js";
import { dotted } from "../shared/drawing.js";
import { drawRows, formatBytes, update } from "./formatting.js";

const KINDS = { transformers: "transformers", rwkv: "RWKV", gguf: "GGUF", remote: "server" };
const FILTER_FROM = 9; // models

/** @typedef {[verb: string, action: () => Promise<boolean>]} Button */

/**
 * The button that loads a model, quantised if it fits only so.
 * @param {ModelsState} models @param {Model} model @returns {Button}
 */
export function loadButton(models, { name, kind, fits_as, options }) {
  const changes = fits_as && fits_as !== "exact" && !options.includes("int4") ? { weights: fits_as } : {};
  const verb = kind === "remote" ? "Connect" : changes.weights ? `Load as ${fits_as}` : "Load";
  return [verb, () => models.switchModel("load", { name, changes })];
}

/** Whether a model fits in memory, as a class name and a label. @param {Model} model */
function fitOf({ damage, is_unsupported, size, fits_as }) {
  if (damage) return is_unsupported ? ["tight", "Unsupported"] : ["large", "Damaged"];
  if (!size) return ["", ""];
  if (!fits_as) return ["large", "Too large"];
  return fits_as === "exact" ? ["fits", "Fits"] : ["tight", `Fits as ${fits_as}`];
}

/**
 * Return a function that draws both lists.
 * @param {Widget<unknown>} widget @param {ModelsState} models @param {(name: string) => unknown} editOptions
 */
export function listsDrawer(widget, models, editOptions) {
  const [filter, modelList] = [widget.find(".filter input"), widget.find(".model-list")];
  const isLoaded = (/** @type {Model} */ model) => model.identity === models.status?.loaded;

  /**
   * @param {HTMLElement} row @param {string} title @param {unknown[]} details @param {Button} button
   * @param {MenuItems} menu
   */
  function drawEntry(row, title, details, [verb, action], menu) {
    const [act, more] = [find(".act", row), find(".more", row)];
    row.title = String(row.dataset.name);
    update(find(".title", row), title);
    update(find(".meta", row), dotted(details));
    update(act, verb);
    Object.assign(act, { ariaLabel: `${verb} ${title}`, onclick: action });
    Object.assign(more, { ariaLabel: `More for ${title}`, disabled: !menu.some(Boolean) });
    more.onclick = () => widget.page.openMenu(more, menu);
  }

  /** @param {Stored} stored @returns {MenuItems[number]} */
  function deleteItem({ name, from_hub, is_downloaded }) {
    const place = from_hub ? "Hugging Face's cache, which other programs share" : models.listing.model_dir;
    const erase = () => confirm(`Delete ${name} from ${place}?`) && models.send("delete", { name });
    return (from_hub || is_downloaded) && ["Delete", "trash", erase];
  }

  /** @param {HTMLElement} row @param {Model} model */
  function drawModel(row, model) {
    const { name, title, kind, size, damage } = model;
    const place = model.is_elsewhere ? kind !== "remote" && name : name.slice(0, -title.length - 1);
    const origin = model.from_hub ? "Hugging Face" : model.program;
    const facts = [size && formatBytes(size), KINDS[kind], origin, place, ...model.options];
    const details = damage ? [origin, place, damage] : facts;
    /** @type {Button} */
    const button = isLoaded(model) ? ["Unload", () => models.switchModel("unload")] : loadButton(models, model);
    drawEntry(row, title, details, button, [
      ["Options", "edit", () => editOptions(name)],
      model.is_elsewhere &&
        !isLoaded(model) && ["Remove from the list", "close", () => models.send("forget", { name })],
      deleteItem(model),
    ]);
    const [fit, label] = isLoaded(model) ? ["loaded", "Loaded"] : fitOf(model);
    update(find(".fit", row), label);
    row.className = fit;
    find("button.act", row).disabled = Boolean(damage) && !isLoaded(model);
  }

  /** @param {HTMLElement} row @param {Adapter} adapter */
  function drawAdapter(row, adapter) {
    const { name, base } = adapter;
    const applied = models.status?.lora ?? [];
    const isApplied = applied.includes(name);
    const lora = isApplied ? applied.filter((other) => other !== name) : [...applied, name];
    const toggle = () => models.switchModel("amend", { changes: { lora } });
    drawEntry(row, name, [base && `for ${base}`], [isApplied ? "Remove" : "Apply", toggle], [deleteItem(adapter)]);
    find("button.act", row).disabled = models.listing.models.find(isLoaded)?.kind !== "transformers";
    update(find(".fit", row), isApplied && "Applied");
    row.className = isApplied ? "loaded" : "";
  }

  function applyFilter() {
    const wanted = filter.value.trim().toLowerCase();
    for (const row of childrenOf(modelList)) {
      row.hidden = !`${row.dataset.name} ${find(".meta", row).textContent}`.toLowerCase().includes(wanted);
    }
  }

  listen(filter, "input", applyFilter);
  return () => {
    const { models: all, adapters, model_dir, lora_dir } = models.listing;
    const hint = `Downloads appear here, with the models of Ollama, LM Studio and llama.cpp, and those in ${model_dir}`;
    update(widget.find(".model-hint"), model_dir && hint);
    update(widget.find(".adapter-hint"), lora_dir && `Download a PEFT adapter, or put its folder in ${lora_dir}`);
    widget.find(".filter").hidden = all.length < FILTER_FROM && !filter.value;
    drawRows(modelList, all, () => widget.clone("entry"), drawModel);
    drawRows(widget.find(".adapter-list"), adapters, () => widget.clone("entry"), drawAdapter);
    applyFilter();
  };
}
