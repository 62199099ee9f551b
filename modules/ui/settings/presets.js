const naming = find(".naming");
const nameField = find("[name=name]", naming);
let isOwn = new Map(); // by preset
let submitName;
const picker = find("[role=combobox]");
const presetList = find("[role=listbox]");
const inTurn = inOrder();
const typed = new Set(); // the settings that changed while the server was being asked

// The server's values arrive late, so what was typed meanwhile stays.
function takeSettings(name, intent) {
  typed.clear();
  return inTurn(async () => {
    await waitFor("saving-settings");
    const { presets, values, error } = await call(name, intent);
    if (presets) isOwn = new Map(presets);
    if (picker.ariaExpanded === "true") showList(true);
    const isNew = values && (name !== "presets" || values.family !== settings().family); // another kind of model has its own
    if (isNew) changeSettings(Object.fromEntries(Object.entries(values).filter(([key]) => !typed.has(key))));
    else if (values && values.preset !== settings().preset && !isOwn.has(settings().preset)) changeSettings({ preset: values.preset });
    return { error };
  });
}

async function refresh() {
  await takeSettings("presets");
  if (!("preset" in settings())) setTimeout(refresh, 2000);
}

async function applyPreset(preset) {
  showList(false);
  const { error } = await takeSettings("use", { preset });
  say(find(".picker .problem"), error);
  return { error };
}

function showList(isShown) {
  picker.ariaExpanded = isShown;
  if (!isShown) return presetList.hidePopover();
  const options = [...isOwn.keys()].map((name, index) => make("div", { id: `preset-${index}`, role: "option", textContent: name, onclick: () => applyPreset(name) }));
  presetList.replaceChildren(...options);
  presetList.style.width = `${picker.offsetWidth}px`;
  showBeside(presetList, picker);
  pointAt(options.find((option) => option.textContent === settings().preset) ?? options[0]);
}

function pointAt(option) {
  for (const each of presetList.children) each.ariaSelected = each === option;
  picker.setAttribute("aria-activedescendant", option.id);
  option.scrollIntoView({ block: "nearest" });
}

picker.addEventListener("click", () => showList(picker.ariaExpanded !== "true"));
picker.addEventListener("blur", () => showList(false));
presetList.addEventListener("mousedown", (event) => event.preventDefault()); // the picker keeps the focus
picker.addEventListener("keydown", (event) => {
  const here = picker.ariaExpanded === "true" && find("[aria-selected=true]", presetList);
  const step = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
  if (!step && !["Enter", " ", ...(here ? ["Escape"] : [])].includes(event.key)) return;
  event.preventDefault();
  if (!here || event.key === "Escape") showList(!here);
  else if (step) pointAt(here[step] ?? here);
  else here.click();
});
hear("settings", (names) => {
  if (names.length === 1 && names[0] !== "preset") typed.add(names[0]);
  Object.assign(picker, { value: settings().preset ?? "", disabled: false });
  document.body.dataset.constrained = ["json_schema", "regex", "grammar_string", "choices", "forced_prefix"].some((name) => settings()[name]);
});
hear("saving-options", (waits) => waits.push(inTurn(() => true)));

// `verb` tells what the name that is being typed would do.
function askName(title, verb, submit) {
  const relabel = () => (find(".primary", naming).textContent = verb(nameField.value.trim().toLowerCase()));
  find("h2", naming).textContent = title;
  find(".when-saving").hidden = verb("") !== "Save";
  say(find(".problem", naming), null);
  [nameField.value, nameField.oninput, submitName] = [settings().preset ?? "", relabel, submit];
  relabel();
  naming.showModal();
  nameField.select();
}

find("form", naming).addEventListener("submit", async (event) => {
  event.preventDefault();
  const { error } = nameField.value.trim() ? await submitName(nameField.value) : { error: "Give the preset a name." };
  say(find(".problem", naming), error);
  if (error) return;
  naming.close();
});

function save() {
  const verb = (typed) => ([...isOwn.keys()].some((name) => name.toLowerCase() === typed) ? "Replace" : "Save");
  askName("Save the preset", verb, (name) => takeSettings("save", { name, settings: settings(), everything: find("[name=everything]").checked }));
}

async function remove(preset) {
  const { receipt, error } = await call("remove", { preset });
  if (error) return notify(error);
  refresh();
  notify(`Moved ${preset} to the trash folder.`, async () => {
    const { error } = await call("restore", { preset, receipt });
    error ? notify(error) : refresh();
  });
}

ignoreSecondClicks(naming);
find(".cancel", naming).addEventListener("click", () => naming.close());
find(".save").addEventListener("click", save);
find(".compare").addEventListener("click", () => openComparison([...isOwn.keys()]));
find(".more").addEventListener("click", () => {
  const { preset } = settings();
  openMenu(find(".more"), [
    isOwn.get(preset) && ["Rename", "edit", () => askName(`Rename ${preset}`, () => "Rename", (name) => takeSettings("rename", { preset, name }))],
    ["Import", "upload", () => find(".import").click()],
    preset && ["Export", "download", () => download("file", { kind: "preset", name: preset })],
    isOwn.get(preset) && ["Delete", "trash", () => remove(preset)],
  ]);
});
takeFiles(find(".import"), find(".tools"), (files) => announce("import", files));
for (const change of ["files", "model"]) hear(change, refresh);
window.addEventListener("focus", refresh);
refresh();
