// One dialog, for a model's options, for a path and for a server. It shows the fields that have a value.
const dialog = find("dialog.options");
const fields = find("form", dialog).elements;
let edited;
let dialogRefusedIn;

function refuseInDialog(error) {
  dialogRefusedIn = situation();
  say(find(".problem", dialog), error);
}

function showFields(title, verb, name, values) {
  edited = { name, options: Object.keys(values), seen: status.switches };
  find("h2", dialog).textContent = title;
  find(".primary", dialog).textContent = verb;
  refuseInDialog(null);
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
  const sent = edited;
  const address = url && (url.includes("://") ? url : `http://${url.trim()}`);
  const { error } = await call("load", { name: sent.name ?? path ?? address, changes, seen: sent.seen });
  if (sent === edited) error ? refuseInDialog(error) : dialog.close();
  if (!error) watchSwitch();
});
dialog.addEventListener("input", () => refuseInDialog(null));
find(".close", dialog).addEventListener("click", () => dialog.close());
find(".open-path").addEventListener("click", () => showFields("Open a path", "Load", null, { path: "" }));
find(".connect").addEventListener("click", () => showFields("Connect to a server", "Connect", null, { url: "", remote_model: "", remote_key: "" }));
