// The dialog that edits one file. It sends only what changed, so the rest of the file stays as it is.
const NEW_ENTRY = { lines: { keys: "", secondary_keys: "" }, content: "", position: 1, depth: 4, insertion_order: 100, enabled: true, whole_words: true };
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
  const label = () => (find("summary", details).textContent = entry.comment || (edits.keys ?? entry.lines.keys) || "Entry");
  const fill = () => {
    if (find("[data-field]", details)) return;
    details.append(stamp(".entry-fields"));
    for (const field of findAll("[data-field]", details)) {
      const [key, value] = [field.type === "checkbox" ? "checked" : "value", entry.lines[field.dataset.field] ?? entry[field.dataset.field]];
      field[key] = value;
      if (field.selectedIndex === -1) field.value = NEW_ENTRY.position;
      field.oninput = () => label((edits[field.dataset.field] = field[key]));
    }
    find("fieldset", details).disabled = details.matches(".replaced");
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

// A link to a lorebook that is not here stays in the list, so that it can be seen and removed.
function offerWorlds(names, linked, replaced) {
  const select = find("[name=world]", sheet);
  const isLinked = (name) => name.toLowerCase() === linked.toLowerCase();
  select.append(...names.map((name) => new Option(name, isLinked(name) ? linked : name)));
  if (linked && !names.some(isLinked)) select.append(new Option(`${linked} (not here)`, linked));
  const entries = findAll(".entry", sheet);
  select.onchange = () => {
    const isReplacing = select.value === linked && replaced.length > 0;
    find(".copies", sheet).hidden = !isReplacing;
    for (const index of replaced) {
      entries[index].classList.toggle("replaced", isReplacing);
      find("fieldset", entries[index])?.toggleAttribute("disabled", isReplacing);
    }
  };
  select.value = linked;
  select.onchange();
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
async function edit(kind, { name, fields, onSaved }) {
  const answer = await call("load", { kind, name });
  if (answer.error) return say(find(".library > .problem"), answer.error);
  if (editor.open) return; // asked for twice, and the user may be typing already
  Object.assign(answer.fields, fields);
  sheet.replaceChildren(stamp(`.${kind}`));
  editing = { kind, name, onSaved, loaded: answer.fields };
  for (const field of findAll("[name]", sheet)) field.value = answer.fields[field.name] ?? "";
  answer.fields.alternate_greetings?.forEach(addGreeting);
  answer.fields.entries?.forEach(addEntry);
  if (kind === "character") offerWorlds(answer.worlds, answer.fields.world ?? "", answer.replaced);
  editing.before = formValues();
  if (name) find(".file-name", sheet)?.closest("label").remove();
  find("h2", editor).textContent = name ? `Edit ${answer.fields.name}` : `New ${kind}`;
  say(find(".problem", editor), null);
  if (kind === "character") {
    const drawPortrait = (picture) => drawAvatar(find(".avatar", sheet), answer.fields.name ?? "", picture);
    drawPortrait(answer.fields.picture);
    takeFiles(find(".portrait", sheet), find(".identity", sheet), ([file]) => drawPortrait(URL.createObjectURL((editing.picture = file))));
  }
  editor.showModal();
}

// The server gets the changed fields as they were loaded too, so that it can keep what another tab has saved since.
async function sendChanges() {
  const { kind, name, loaded } = editing;
  const changed = name ? changes() : { ...changes(), name: formValues().name, text: formValues().text };
  if (!Object.keys(changed).length) return { name };
  const intent = { kind, name, changes: changed, seen: Object.fromEntries(Object.keys(changed).map((key) => [key, loaded[key]])) };
  const answer = await call("save", { ...intent, insist: false });
  if (!answer.question) return answer;
  return confirm(answer.question) ? call("save", { ...intent, insist: true }) : { error: "Not saved. Your text is still here." };
}

find("form", editor).addEventListener("submit", async (event) => {
  event.preventDefault();
  const saving = editing;
  if (saving.isSent) return;
  const title = formValues().name;
  const focused = document.activeElement;
  saving.isSent = sheet.inert = true; // what is typed from now on would not be saved
  const answer = await sendChanges();
  sheet.inert = false;
  if (answer.error) {
    saving.isSent = false;
    focused.focus();
    return editor.open ? say(find(".problem", editor), answer.error) : notify(answer.error);
  }
  if (editing === saving) editor.close();
  const { error } = saving.picture ? await upload("picture", saving.picture, { character: answer.name }) : {};
  const saved = `Saved ${saving.name ? (title ?? saving.name) : answer.name}`;
  notify(error ? `${saved}, but not its picture. ${error}` : `${saved}.`);
  announce("files");
  saving.onSaved?.(answer.name);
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
