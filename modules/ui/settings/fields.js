// Some settings' fields. What is typed applies at once, because each request carries the settings with it.
const fieldset = find("fieldset");
const unsaved = new Set(); // names
const inTurn = inOrder();
let isTyping = false;

function addField({ name, kind, label, help, example, range }) {
  const field = Object.assign(stamp(`.${kind}`), { id: name });
  const note = make("p", { className: "note", id: `${name}-help` });
  note.append(...help.split("`").map((part, index) => (index % 2 ? make("code", { textContent: part }) : part)));
  field.append(note, make("p", { className: "problem", role: "status", hidden: true }));
  find("span", field).textContent = label;
  for (const input of findAll("input, textarea", field)) {
    Object.assign(input, { name, placeholder: example }, range);
    input.setAttribute("aria-describedby", note.id);
  }
  fieldset.append(field);
}

function showMistake(name, error) {
  const field = find(`#${name}`);
  field.classList.toggle("invalid", Boolean(error));
  say(find(".problem", field), error);
}

function drawValues(names, except) {
  for (const input of findAll("[name]").filter((input) => input !== except && names.includes(input.name))) {
    input[input.type === "checkbox" ? "checked" : "value"] = settings()[input.name] ?? "";
    if (!except) showMistake(input.name, null);
  }
  fieldset.disabled = !("preset" in settings());
}

const save = () =>
  inTurn(async () => {
    for (const name of [...unsaved]) {
      unsaved.delete(name);
      const { error } = await call("remember", { name, value: settings()[name] });
      if (error === NO_ANSWER) unsaved.add(name);
      else showMistake(name, error);
    }
  });

fieldset.addEventListener("input", ({ target }) => {
  const number = Number.isNaN(target.valueAsNumber) ? "" : target.valueAsNumber;
  const value = { checkbox: target.checked, number, range: number }[target.type] ?? target.value;
  isTyping = true;
  changeSettings({ [target.name]: value });
  isTyping = false;
  drawValues([target.name], target);
  unsaved.add(target.name);
  save();
});
props.value.forEach(addField);
drawValues(Object.keys(settings()));
hear("settings", (names) => isTyping || drawValues(names));
hear("saving-settings", (waits) => waits.push(save()));
