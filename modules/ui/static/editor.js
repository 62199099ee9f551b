// The dialog that edits one file. It sends only what changed, so the rest of the file stays as it is.
const NEW_ENTRY = { keys: [], secondary_keys: [], content: "", position: 1, depth: 4, insertion_order: 100, enabled: true };
const editor = find(".editor");
const sheet = find(".sheet", editor);
const entryEdits = new WeakMap();
let editing = null;

function addGreeting(text = "") {
  const label = stamp(".greeting");
  find("textarea", label).value = text;
  find(".greetings", sheet).append(label);
  return label;
}

// A lorebook can have thousands of entries, so each gets its fields when it is first opened.
function addEntry(entry, index) {
  const details = stamp(".entry");
  const edits = index === undefined ? {} : { index };
  const label = () => (find("summary", details).textContent = entry.comment || String(edits.keys ?? entry.keys.join(", ")) || "Entry");
  const fill = () => {
    if (find("[data-field]", details)) return;
    details.append(stamp(".entry-fields"));
    for (const field of findAll("[data-field]", details)) {
      const [key, value] = [field.type === "checkbox" ? "checked" : "value", entry[field.dataset.field]];
      field[key] = Array.isArray(value) ? value.join(", ") : value;
      if (field.selectedIndex === -1) field.value = NEW_ENTRY.position;
      field.oninput = () => label((edits[field.dataset.field] = field[key]));
    }
    find(".remove-entry", details).onclick = () => {
      details.remove();
      find(".add-entry", sheet).focus();
    };
  };
  entryEdits.set(details, edits);
  details.addEventListener("toggle", fill);
  find(".entries", sheet).append(details);
  label();
  if (index !== undefined) return;
  fill();
  details.open = true;
  find("input", details).focus();
}

function formValues() {
  const values = Object.fromEntries(findAll("[name]", sheet).map((field) => [field.name, field.value]));
  if (find(".greetings", sheet)) values.alternate_greetings = findAll(".greetings textarea", sheet).map((area) => area.value);
  if (find(".entries", sheet)) values.entries = findAll(".entry", sheet).map((details) => ({ ...entryEdits.get(details) }));
  return values;
}

function changes() {
  const differs = ([name, value]) => JSON.stringify(value) !== JSON.stringify(editing.before[name]);
  return Object.fromEntries(Object.entries(formValues()).filter(differs));
}

const isDirty = () => editor.open && Boolean(Object.keys(changes()).length || editing.picture);

// Without a `name`, this makes a new file, which starts with `fields`.
async function edit(kind, { name, fields = {}, onSaved }) {
  const answer = name ? await call("load", { kind, name }) : { fields };
  if (answer.error) return say(find(".library > .problem"), answer.error);
  sheet.replaceChildren(stamp(`.${kind}`));
  editing = { kind, name, onSaved };
  for (const field of findAll("[name]", sheet)) field.value = answer.fields[field.name] ?? "";
  answer.fields.alternate_greetings?.forEach(addGreeting);
  answer.fields.entries?.forEach(addEntry);
  editing.before = formValues();
  if (name) find(".file-name", sheet)?.closest("label").remove();
  find("h2", editor).textContent = name ? `Edit ${name}` : `New ${kind}`;
  say(find(".problem", editor), null);
  if (kind === "character") {
    const drawPortrait = (picture) => drawAvatar(find(".avatar", sheet), answer.fields.name ?? "", picture);
    drawPortrait(answer.fields.picture);
    takeFiles(find(".portrait", sheet), find(".identity", sheet), ([file]) => drawPortrait(URL.createObjectURL((editing.picture = file))));
  }
  editor.showModal();
}

find("form", editor).addEventListener("submit", async (event) => {
  event.preventDefault();
  const { kind, name, picture, onSaved } = editing;
  const changed = name ? changes() : { ...changes(), name: formValues().name, text: formValues().text };
  let answer = Object.keys(changed).length ? await call("save", { kind, name, changes: changed }) : { name };
  if (answer.error) return say(find(".problem", editor), answer.error);
  editor.close();
  const { error } = picture ? await upload("picture", picture, { character: answer.name }) : {};
  notify(error ? `Saved ${answer.name}, but not its picture. ${error}` : `Saved ${answer.name}.`);
  announce("files");
  onSaved?.(answer.name);
});

function closeEditor(event) {
  event.preventDefault();
  if (!isDirty() || confirm("Discard your changes?")) editor.close();
}

editor.addEventListener("cancel", (event) => event.target === editor && closeEditor(event));
editor.addEventListener("click", (event) => {
  if (event.target.matches(".close")) closeEditor(event);
  if (event.target.matches(".add-greeting")) find("textarea", addGreeting()).focus();
  if (event.target.matches(".add-entry")) addEntry(NEW_ENTRY);
});
window.addEventListener("beforeunload", (event) => isDirty() && event.preventDefault());
