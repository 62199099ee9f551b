const naming = find(".naming");
const nameField = find("[name=name]", naming);
let isOwn = new Map(); // by preset
let family;
let submitName;

const shownSettings = () => window.tokenloomSettings ?? {};

// Another kind of model has its own settings.
async function refresh() {
  const answer = await call("presets");
  if (answer.error) return;
  const isSameList = JSON.stringify(answer.presets) === JSON.stringify([...isOwn]);
  if (family && family !== answer.family) trigger("change");
  else if (family && !isSameList) trigger("input");
  [isOwn, family] = [new Map(answer.presets), answer.family];
}

// `verb` tells what the name that is being typed would do.
function askName(title, verb, submit) {
  const relabel = () => (find(".primary", naming).textContent = verb(nameField.value.trim().toLowerCase()));
  find("h2", naming).textContent = title;
  find(".when-saving").hidden = verb("") !== "Save";
  say(find(".problem", naming), null);
  [nameField.value, nameField.oninput, submitName] = [shownSettings().preset ?? "", relabel, submit];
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
  trigger("change");
  refresh();
});

function save() {
  const verb = (typed) => ([...isOwn.keys()].some((name) => name.toLowerCase() === typed) ? "Replace" : "Save");
  askName("Save the preset", verb, (name) => call("save", { name, settings: shownSettings(), everything: find("[name=everything]").checked }));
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

find(".cancel", naming).addEventListener("click", () => naming.close());
find(".save").addEventListener("click", save);
find(".compare").addEventListener("click", () => openComparison([...isOwn.keys()]));
find(".more").addEventListener("click", () => {
  const { preset } = shownSettings();
  openMenu(find(".more"), [
    isOwn.get(preset) && ["Rename", "edit", () => askName(`Rename ${preset}`, () => "Rename", (name) => call("rename", { preset, name }))],
    ["Import", "upload", () => find(".import").click()],
    preset && ["Export", "download", () => download("file", { kind: "preset", name: preset })],
    isOwn.get(preset) && ["Delete", "trash", () => remove(preset)],
  ]);
});
takeFiles(find(".import"), find(".tools"), (files) => announce("import", files));
for (const change of ["files", "model"]) hear(change, refresh);
window.addEventListener("focus", refresh);
refresh();
