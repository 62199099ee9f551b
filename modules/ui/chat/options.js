// The open chat's options, in the settings sidebar.
/** @import { Widget } from "../shared/widget.js" */
/** @import { ChatOptions, ChatOptionsServer } from "./types.d.ts" */
import { pickSavedPrompt } from "../library/saved_prompts.js";
import { listen } from "../shared/dom.js";
import { typeInto } from "../shared/fields.js";
import { optionsForm } from "../shared/options_form.js";

/**
 * Fill a list. The chosen name stays in it even if its file is gone, so that the choice can be seen and undone.
 * @param {HTMLSelectElement} select @param {string} blankLabel @param {string[]} names @param {string} chosen
 */
function fillList(select, blankLabel, names, chosen, titles = new Map()) {
  const options = [...new Set([...names, chosen])]
    .filter(Boolean)
    .map((name) => new Option(titles.get(name) ?? name, name));
  select.replaceChildren(new Option(blankLabel, ""), ...options);
}

/** @param {Widget<ChatOptionsServer>} widget */
export function start(widget) {
  const { page, server, find, onClick } = widget;
  const [persona, template] = [find("select[name=persona]"), find("select[name=template]")];
  /** @type {ChatOptions} */
  let loaded;

  /** @param {string} personaName @param {string} style */
  function hideUnusedFields(personaName, style) {
    find(".without-persona").hidden = Boolean(personaName);
    find(".with-instruction").hidden = style !== "chat-instruct";
  }

  /** @param {ChatOptions} options */
  function prepare(options) {
    const { values, choices, personas, formats, own } = options;
    loaded = options;
    fillList(persona, "None", choices.persona, values.persona, new Map(Object.entries(personas)));
    fillList(template, own.label, [...choices.template, ...formats], values.template);
    hideUnusedFields(values.persona, values.style);
  }

  const refresh = optionsForm(widget, () => page.chat, prepare);
  listen(find("form"), "input", () => hideUnusedFields(persona.value, find("select[name=style]").value));
  onClick(".prompts", () =>
    pickSavedPrompt(widget, find(".prompts"), (text) => {
      const area = find("textarea[name=system_prompt]");
      area.select();
      typeInto(area, text);
    }),
  );
  // The model's own template is edited as a copy, which the model then uses.
  onClick(".edit-template", () => {
    const name = template.value;
    const onSaved = (/** @type {string} */ value) => server.choose({ name: "template", value }).then(refresh);
    const edit = loaded.choices.template.includes(name) ? { name } : { fields: { text: loaded.own.text }, onSaved };
    page.openTab("library", { kind: "template", edit });
  });
}
