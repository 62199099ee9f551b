// A form of options that save themselves. The script that follows defines `opened()`, which gives their chat or document,
// and `drawForm(answer)`, which fills the lists to choose from before the values are set.
const form = find("form");
const fields = form.elements;
const unsaved = new Map(); // by field, with the conversation that was open when it changed
let loaded = null;
const inTurn = inOrder();

function lock(isLocked) {
  for (const field of fields) field.disabled = isLocked;
}

async function refresh() {
  const conversation = opened();
  if (conversation !== loaded?.conversation) lock(true); // what is typed now would go to the wrong one
  await save();
  const answer = conversation && (await call("options", { conversation }));
  if (!answer || answer.error || conversation !== opened()) return;
  lock(false);
  if (unsaved.size && conversation === loaded?.conversation) return;
  if (JSON.stringify(loaded) === JSON.stringify({ ...answer, conversation })) return;
  findAll(".problem").forEach((problem) => problem.remove());
  const { values, choices } = (loaded = { ...answer, conversation });
  drawForm(loaded);
  const books = [...new Set([...choices.lorebook, ...values.lorebooks])].map((value) => {
    const label = make("label", { className: "check" });
    label.append(make("input", { type: "checkbox", name: "lorebooks", value, checked: values.lorebooks.includes(value) }), value);
    return label;
  });
  find(".books").replaceChildren(...books);
  for (const [name, value] of Object.entries(values)) {
    if (name !== "lorebooks") fields.namedItem(name)[typeof value === "boolean" ? "checked" : "value"] = value;
  }
}

// Whether the server has answered for all that was changed.
function save() {
  return inTurn(async () => {
    for (const [field, intent] of [...unsaved]) {
      const { error } = await call("choose", intent);
      const place = field.closest("fieldset") ?? field.closest("label");
      if (place.nextElementSibling?.matches(".problem")) place.nextElementSibling.remove();
      if (error) place.after(make("p", { className: "problem", role: "alert", textContent: error }));
      if (unsaved.get(field) === intent && error !== NO_ANSWER) unsaved.delete(field);
      if (!error && loaded.conversation === intent.conversation) loaded.values[intent.name] = intent.lorebook ? findAll(".books :checked").map((book) => book.value) : intent.value;
      if (!error) announce("options");
      if (error === NO_ANSWER) return false;
    }
    return true;
  });
}

const saveSoon = debounced(save, 400);
form.addEventListener("input", ({ target }) => {
  if (!loaded) return;
  const value = { number: target.value || 0, checkbox: target.checked }[target.type] ?? target.value;
  const lorebook = target.name === "lorebooks" ? target.value : undefined;
  unsaved.set(target, { conversation: loaded.conversation, name: target.name, value, lorebook });
  saveSoon();
});
form.addEventListener("change", save);
form.addEventListener("submit", (event) => event.preventDefault());
for (const button of findAll("[data-manage]")) {
  button.addEventListener("click", () => visit("library", { kind: button.dataset.manage }));
}
hear("saving-options", (waits) => waits.push(save()));
for (const change of ["conversation", "files", "model"]) hear(change, refresh);
window.addEventListener("focus", refresh);
window.addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());
