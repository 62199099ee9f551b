const KINDS = { transformers: "transformers", rwkv: "RWKV", gguf: "GGUF", remote: "server" };
const DRAFTS = { transformers: true, rwkv: true };
const FILTER_FROM = 9;
let listed = { models: [], adapters: [] };
let listings = 0;

const amount = (bytes) => (bytes >= 1e9 ? `${(bytes / 1e9).toFixed(1)} GB` : bytes >= 1e6 ? `${Math.round(bytes / 1e6)} MB` : `${Math.round(bytes / 1e3)} kB`);
const dotted = (parts) => parts.filter(Boolean).join(" · ");

// Rows are kept from one frame to the next, so that a click, the focus or an open menu is never lost.
function drawRows(list, template, items, draw) {
  const rows = new Map([...list.children].map((row) => [row.dataset.name, row]));
  for (const [name, row] of rows) if (!items.some((item) => item.name === name)) row.remove();
  items.forEach((item, index) => {
    const row = rows.get(item.name) ?? stamp(template);
    row.dataset.name = item.name;
    if (list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
    draw(row, item);
  });
}

// Writing the same text again would end a selection, and have a screen reader repeat an alert.
function update(place, text) {
  if (place.textContent !== (text || "") || place.hidden === Boolean(text)) say(place, text || null);
}

function drawEntry(row, title, meta, [verb, action], menu) {
  const [act, more] = [find(".act", row), find(".more", row)];
  row.title = row.dataset.name;
  update(find(".title", row), title);
  update(find(".meta", row), dotted(meta));
  update(act, verb);
  Object.assign(act, { ariaLabel: `${verb} ${title}`, onclick: action });
  Object.assign(more, { ariaLabel: `More for ${title}`, onclick: () => openMenu(more, menu), disabled: !menu.some(Boolean) });
}

function deletion({ name, from_hub, is_downloaded }) {
  const place = from_hub ? "Hugging Face's cache, which other programs share" : listed.model_dir;
  const erase = () => confirm(`Delete ${name} from ${place}?`) && ask("delete", { name });
  return (from_hub || is_downloaded) && ["Delete", "trash", erase];
}

const isLoaded = (model) => model.identity === status.loaded;

function fitOf(model) {
  if (isLoaded(model)) return ["loaded", "Loaded"];
  if (model.damage) return ["large", "Damaged"];
  if (!model.size) return ["", null];
  return model.fits_as === "exact" ? ["fits", "Fits"] : model.fits_as ? ["tight", `Fits as ${model.fits_as}`] : ["large", "Too large"];
}

function loading({ name, kind, fits_as, options }) {
  const changes = fits_as && fits_as !== "exact" && !options.includes("int4") ? { weights: fits_as } : {};
  return [kind === "remote" ? "Connect" : changes.weights ? `Load as ${fits_as}` : "Load", () => switchBy("load", { name, changes })];
}

function drawModel(row, model) {
  const { name, title, kind, size, damage } = model;
  const owner = model.from_hub ? name.slice(0, -title.length - 1) : model.is_elsewhere && kind !== "remote" && name;
  const action = isLoaded(model) ? ["Unload", () => switchBy("unload")] : loading(model);
  drawEntry(row, title, damage ? [damage] : [size && amount(size), KINDS[kind], owner, ...model.options], action, [
    ["Options", "edit", () => editOptions(name)],
    model.is_elsewhere && !isLoaded(model) && ["Remove from the list", "close", () => ask("forget", { name })],
    deletion(model),
  ]);
  const [fit, label] = fitOf(model);
  update(find(".fit", row), label);
  row.className = fit;
  find(".act", row).disabled = Boolean(damage) && !isLoaded(model);
}

function drawAdapter(row, adapter) {
  const { name, base } = adapter;
  const applied = status.lora ?? [];
  const isApplied = applied.includes(name);
  const lora = isApplied ? applied.filter((other) => other !== name) : [...applied, name];
  const action = [isApplied ? "Remove" : "Apply", () => switchBy("amend", { changes: { lora } })];
  drawEntry(row, name, [base && `for ${base}`], action, [deletion(adapter)]);
  find(".act", row).disabled = !listed.models.some((model) => isLoaded(model) && model.kind === "transformers");
  update(find(".fit", row), isApplied && "Applied");
  row.className = isApplied ? "loaded" : "";
}

function applyFilter() {
  const wanted = find(".filter input").value.trim().toLowerCase();
  for (const row of find(".model-list").children) row.hidden = !row.dataset.name.toLowerCase().includes(wanted);
}

function drawLists() {
  drawRows(find(".model-list"), ".entry", listed.models, drawModel);
  drawRows(find(".adapter-list"), ".entry", listed.adapters, drawAdapter);
  drawRows(find(".downloads"), ".download", status.downloads, drawDownload);
  applyFilter();
}

async function refreshLists() {
  const mine = ++listings;
  const answer = await call("listing");
  if (mine !== listings) return;
  if (answer.error) return (listedFor = null); // the next poll asks again
  listed = answer;
  find(".model-hint").textContent = `Downloads appear here, and so does what you put in ${listed.model_dir}`;
  find(".adapter-hint").textContent = `Download a PEFT adapter, or put its folder in ${listed.lora_dir}`;
  find(".filter").hidden = listed.models.length < FILTER_FROM && !find(".filter input").value;
  drawLists();
}

function remaining(seconds) {
  return seconds < 90 ? `${Math.ceil(seconds)} s left` : seconds < 5400 ? `${Math.round(seconds / 60)} min left` : `${(seconds / 3600).toFixed(1)} h left`;
}

function drawChoice(repository, [file, size]) {
  const button = make("button", { className: "choice", textContent: `${file} · ${amount(size)}` });
  button.onclick = async () => (await ask("start_download", { name: `${repository}/${file}` })) && ask("discard_download", { name: repository });
  return button;
}

function drawDownload(row, { name, model, state, done, total, speed, retry_in, error, choices }) {
  const files = Object.entries(choices).sort((a, b) => a[1] - b[1]);
  const bytes = total && `${amount(done)} of ${amount(total)}`;
  const pace = retry_in ? [`The server is busy. Trying again in ${retry_in} s`] : [speed && `${amount(speed)}/s`, speed && total && remaining((total - done) / speed)];
  const meta = { running: [bytes || "Asking for its files", ...pace], cancelled: ["Cancelled", bytes], done: ["Downloaded", total && amount(total)], failed: [done && bytes] };
  const hasProgress = total && state !== "done" && (done || state === "running");
  row.className = state;
  update(find(".title", row), name);
  update(find(".meta", row), files.length ? "Choose one of its files." : dotted(meta[state]));
  update(find(".problem", row), !files.length && error);
  Object.assign(find("progress", row), { hidden: !hasProgress, max: total || 1, value: done, ariaLabel: `Download of ${name}` });
  const arrived = listed.models.find((each) => each.name === model);
  const [loadVerb, load] = arrived ? loading(arrived) : [];
  const actions = {
    running: ["Cancel", () => ask("cancel_download", { name })],
    cancelled: ["Resume", () => ask("start_download", { name })],
    failed: [!files.length && (done ? "Resume" : "Try again"), () => ask("start_download", { name })],
    done: [loadVerb, async () => (await load()) && ask("discard_download", { name })],
  };
  const [verb, onclick] = actions[state];
  update(find(".act", row), verb);
  Object.assign(find(".act", row), { ariaLabel: `${verb} the download ${name}`, onclick });
  const discard = state === "done" || (state === "failed" && !done) ? "Dismiss" : "Discard";
  Object.assign(find(".discard", row), { title: discard, ariaLabel: `${discard} ${name}`, hidden: state === "running", onclick: () => ask("discard_download", { name }) });
  if (row.dataset.files === String(files)) return;
  row.dataset.files = files;
  find(".files", row).replaceChildren(...files.map((file) => drawChoice(name, file)));
}

find(".filter input").addEventListener("input", applyFilter);
