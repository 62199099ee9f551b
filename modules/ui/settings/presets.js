// Apply, save, rename and delete presets. This widget also brings the settings' values to the page.
/** @import { Widget } from "../shared/widget.js" */
/** @import { PresetAnswer, PresetsServer } from "./types.d.ts" */
import { ignoreSecondClicks, listen, say } from "../shared/dom.js";
import { Latest, RETRY_MS, serialQueue } from "../shared/scheduling.js";
import { NO_ANSWER } from "../shared/widget.js";
import { download, onFiles } from "../transfers.js";
import { comparisonDialog } from "./compare.js";
import { presetPicker } from "./preset_picker.js";

const CONSTRAINTS = ["json_schema", "regex", "grammar_string", "choices", "forced_prefix"];

/**
 * Run the dialog that asks for a preset's name. Returns a function that opens it.
 * `verb` labels the button for the name that is being typed, and `submit` resolves to an error, if there is one.
 * @param {Widget<unknown>} widget
 * @returns {(title: string, verb: (name: string) => string, submit: (name: string) => Promise<string | void>) => void}
 */
function nameDialog({ page, find, onClick }) {
  const [dialog, field, problem] = [find("dialog.naming"), find(".naming input[name=name]"), find(".naming .problem")];
  ignoreSecondClicks(dialog);
  onClick(".naming .cancel", () => dialog.close());
  return (title, verb, submit) => {
    const relabel = () => (find(".naming .primary").textContent = verb(field.value.trim().toLowerCase()));
    find(".naming h2").textContent = title;
    find(".when-saving").hidden = verb("") !== "Save";
    find(".naming form").onsubmit = async (event) => {
      event.preventDefault();
      const error = field.value.trim() ? await submit(field.value) : "Give the preset a name.";
      say(problem, error ?? null);
      if (!error) dialog.close();
    };
    say(problem, null);
    Object.assign(field, { value: page.settings.preset ?? "", oninput: relabel });
    relabel();
    dialog.showModal();
    field.select();
  };
}

/** @param {Widget<PresetsServer>} widget */
export function start(widget) {
  const { page, server, find, onClick } = widget;
  /** Whether each preset is the user's own. @type {Map<unknown, boolean>} */
  let isOwn = new Map();
  /** The settings that the user changed while the server was being asked. @type {Set<string>} */
  const typed = new Set();
  /** The presets that hold more than samplers, in lower case. @type {string[]} */
  let withExtras = [];
  const [enqueue, picks] = [serialQueue(), new Latest()];
  const names = () => [...isOwn.keys()].map(String);
  const redrawPicker = presetPicker(widget, names, apply);
  const askName = nameDialog(widget);
  const openComparison = comparisonDialog(widget, apply);

  /**
   * Make a request, and take the values from its answer, except those typed meanwhile. Resolves to its error, if any.
   * A refresh takes them only if they are for another family of models, each of which has its own.
   * @param {() => Promise<PresetAnswer>} request
   */
  function takeSettings(request, isRefresh = false) {
    typed.clear();
    return enqueue(async () => {
      await page.waitFor("saving-settings");
      const { presets, with_extras, values, error } = await request();
      if (error) return error;
      if (presets) isOwn = new Map(presets);
      withExtras = with_extras?.map((name) => name.toLowerCase()) ?? withExtras;
      redrawPicker();
      const { family, preset } = page.settings;
      if (!isRefresh || values.family !== family) {
        page.changeSettings(Object.fromEntries(Object.entries(values).filter(([name]) => !typed.has(name))));
      } else if (values.preset !== preset && !isOwn.has(preset)) page.changeSettings({ preset: values.preset ?? null });
    });
  }

  async function refresh() {
    await takeSettings(() => server.presets(), true);
    if (!("preset" in page.settings)) setTimeout(refresh, 2000);
  }

  /** @param {string} preset */
  async function apply(preset) {
    const isLatest = picks.begin();
    const error = await takeSettings(() => server.use({ preset }));
    say(find(".picker .problem"), error ?? null);
    if (error === NO_ANSWER) setTimeout(() => isLatest() && apply(preset), RETRY_MS); // the server may have taken it
    return error;
  }

  function save() {
    const everything = find("input[name=everything]");
    const verb = (/** @type {string} */ name) => {
      everything.checked ||= withExtras.includes(name); // or else replacing it would strip them unnoticed
      return names().some((each) => each.toLowerCase() === name) ? "Replace" : "Save";
    };
    askName("Save the preset", verb, (name) => {
      const intent = { name, settings: page.settings, everything: everything.checked };
      return takeSettings(() => server.save(intent));
    });
  }

  /** @param {string} preset */
  function rename(preset) {
    const submit = (/** @type {string} */ name) => takeSettings(() => server.rename({ preset, name }));
    askName(`Rename ${preset}`, () => "Rename", submit);
  }

  /** @param {string} preset */
  async function remove(preset) {
    const { trash_id, error } = await server.remove({ preset });
    if (error) return page.notify(error);
    refresh();
    page.notify(`Moved ${preset} to the trash folder.`, async () => {
      const { error } = await server.restore({ preset, trash_id });
      error ? page.notify(error) : refresh();
    });
  }

  page.on("settings", (changed) => {
    if (changed.length === 1 && changed[0] !== "preset") typed.add(changed[0]);
    document.body.dataset.constrained = String(CONSTRAINTS.some((name) => page.settings[name]));
  });
  page.on("saving-options", (saves) => saves.push(enqueue(() => true)));
  onClick(".save", save);
  onClick(".compare", () => openComparison(names()));
  onClick(".more", () => {
    const preset = page.settings.preset ?? "";
    page.openMenu(find(".more"), [
      isOwn.get(preset) && ["Rename", "edit", () => rename(preset)],
      ["Import", "upload", () => find(".import").click()],
      preset && ["Export", "download", () => download(page, "file", { kind: "preset", name: preset })],
      isOwn.get(preset) && ["Delete", "trash", () => remove(preset)],
    ]);
  });
  onFiles(find(".import"), find(".tools"), (files) => page.emit("import", files));
  page.on(["files", "model"], refresh);
  listen(window, "focus", refresh);
  refresh();
}
