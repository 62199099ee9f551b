// One dialog, for a model's options, for a path and for a server. It shows the fields that have a value.
const dialog = find("dialog.options");
const fields = find("form", dialog).elements;
let edited;

function showFields(title, verb, name, values) {
  edited = { name, options: Object.keys(values) };
  find("h2", dialog).textContent = title;
  find(".primary", dialog).textContent = verb;
  say(find(".problem", dialog), null);
  const ticked = values.lora ?? [];
  const adapters = [...new Set([...ticked, ...listed.adapters.map((adapter) => adapter.name)])].map((value) => {
    const label = make("label", { className: "check" });
    label.append(make("input", { type: "checkbox", value, checked: ticked.includes(value) }), value);
    return label;
  });
  find(".loras").replaceChildren(...adapters);
  for (const place of findAll("[data-option]")) {
    const { option } = place.dataset;
    place.hidden = !(option in values) || (option === "lora" && !adapters.length);
    if (option === "lora") continue;
    fields[option].disabled = place.hidden;
    fields[option][fields[option].type === "checkbox" ? "checked" : "value"] = values[option] ?? "";
  }
  dialog.showModal();
  find(".sheet :is(input, select):enabled", dialog).focus();
}

async function editOptions(name) {
  const { title, values, draft, error } = await call("options", { name });
  if (error) return refuse(error);
  const drafts = new Set([draft, ...listed.models.filter((model) => model.name !== name && model.kind in DRAFTS).map((model) => model.name)]);
  find("datalist").replaceChildren(...[...drafts].filter(Boolean).map((value) => make("option", { value })));
  fields.draft_model.placeholder = draft ? `None. ${draft} suits this model` : "None";
  showFields(title, "remote_key" in values ? "Connect" : "Load", name, values);
}

function valueOf(option) {
  if (option === "lora") return findAll(".loras :checked").map((box) => box.value);
  return fields[option].type === "checkbox" ? fields[option].checked : fields[option].value;
}

find("form", dialog).addEventListener("submit", async (event) => {
  event.preventDefault();
  const { path, url, ...changes } = Object.fromEntries(edited.options.map((option) => [option, valueOf(option)]));
  if (!changes.remote_key) delete changes.remote_key;
  const { error } = await call("load", { name: edited.name ?? path ?? url, changes });
  say(find(".problem", dialog), error);
  if (error) return;
  dialog.close();
  watchSwitch();
});
find(".close", dialog).addEventListener("click", () => dialog.close());
find(".open-path").addEventListener("click", () => showFields("Open a path", "Load", null, { path: "" }));
find(".connect").addEventListener("click", () => showFields("Connect to a server", "Connect", null, { url: "", remote_model: "", remote_key: "" }));
