const form = find("form");
const fields = form.elements;
const unsaved = new Map(); // by field, with the chat that was open when it changed
let loaded = null;
let saving = Promise.resolve();

function arrange() {
  find(".without-persona").hidden = Boolean(fields.persona.value);
  find(".with-instruction").hidden = fields.namedItem("style").value !== "chat-instruct";
}

// A file that is gone stays in its list, so that the choice can be seen and undone.
function offer(select, first, names, chosen) {
  const options = [...new Set([...names, chosen])].filter(Boolean).map((name) => new Option(name, name));
  select.replaceChildren(new Option(first, ""), ...options);
}

async function refresh() {
  const chat = openChat();
  await save();
  const answer = chat && (await call("options", { chat }));
  if (!answer || answer.error || chat !== openChat() || (unsaved.size && chat === loaded?.chat)) return;
  if (JSON.stringify(loaded) === JSON.stringify({ ...answer, chat })) return;
  findAll(".problem").forEach((problem) => problem.remove());
  const { values, choices, formats, own } = (loaded = { ...answer, chat });
  offer(fields.persona, "None", choices.persona, values.persona);
  offer(fields.template, own.label, [...choices.template, ...formats], values.template);
  const books = [...new Set([...choices.lorebook, ...values.lorebooks])].map((value) => {
    const label = make("label", { className: "check" });
    label.append(make("input", { type: "checkbox", name: "lorebooks", value, checked: values.lorebooks.includes(value) }), value);
    return label;
  });
  find(".books").replaceChildren(...books);
  for (const [name, value] of Object.entries(values)) if (name !== "lorebooks") fields.namedItem(name).value = value;
  arrange();
}

function save() {
  return (saving = saving.then(async () => {
    for (const [field, intent] of [...unsaved]) {
      const { error } = await call("choose", intent);
      const place = field.closest("fieldset") ?? field.closest("label");
      if (place.nextElementSibling?.matches(".problem")) place.nextElementSibling.remove();
      if (error) place.after(make("p", { className: "problem", role: "alert", textContent: error }));
      if (unsaved.get(field) === intent && error !== NO_ANSWER) unsaved.delete(field);
      if (!error && loaded.chat === intent.chat) loaded.values[intent.name] = intent.value;
      if (!error) announce("options");
    }
  }));
}

const saveSoon = debounced(save, 400);
form.addEventListener("input", ({ target }) => {
  if (!loaded) return;
  const ticked = findAll(".books :checked").map((book) => book.value);
  const value = target.name === "lorebooks" ? ticked : target.type === "number" ? target.value || 0 : target.value;
  unsaved.set(target, { chat: loaded.chat, name: target.name, value });
  arrange();
  saveSoon();
});
form.addEventListener("change", save);
form.addEventListener("submit", (event) => event.preventDefault());
for (const button of findAll("[data-manage]")) {
  button.addEventListener("click", () => visit("library", { kind: button.dataset.manage }));
}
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
for (const change of ["chat", "files", "model"]) hear(change, refresh);
window.addEventListener("focus", refresh);
window.addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());
refresh();
