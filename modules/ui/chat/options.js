const opened = openChat;

function arrange(persona, style) {
  find(".without-persona").hidden = Boolean(persona);
  find(".with-instruction").hidden = style !== "chat-instruct";
}

// A file that is gone stays in its list, so that the choice can be seen and undone.
function offer(select, first, names, chosen, titles = new Map()) {
  const options = [...new Set([...names, chosen])].filter(Boolean).map((name) => new Option(titles.get(name) ?? name, name));
  select.replaceChildren(new Option(first, ""), ...options);
}

function drawForm({ values, choices, personas, formats, own }) {
  offer(fields.persona, "None", choices.persona, values.persona, new Map(Object.entries(personas)));
  offer(fields.template, own.label, [...choices.template, ...formats], values.template);
  arrange(values.persona, values.style);
}

form.addEventListener("input", () => arrange(fields.persona.value, fields.namedItem("style").value));
find(".prompts").addEventListener("click", () =>
  pickPrompt(find(".prompts"), (text) => {
    fields.system_prompt.select();
    typeInto(fields.system_prompt, text);
  }),
);
// The model's own template is edited as a copy, which the model then uses.
find(".edit-template").addEventListener("click", () => {
  const name = fields.template.value;
  const onSaved = (value) => call("choose", { name: "template", value }).then(refresh);
  const edit = loaded.choices.template.includes(name) ? { name } : { fields: { text: loaded.own.text }, onSaved };
  visit("library", { kind: "template", edit });
});
refresh();
