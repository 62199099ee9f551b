const KINDS = { transformers: "transformers", rwkv: "RWKV", gguf: "GGUF", remote: "server" };
const DRAFTS = { transformers: true, rwkv: true };
const FILTER_FROM = 9;
const downloadRows = new Map();
let listed = { models: [], adapters: [] };

const amount = (bytes) => (bytes >= 1e9 ? `${(bytes / 1e9).toFixed(1)} GB` : bytes >= 1e6 ? `${Math.round(bytes / 1e6)} MB` : `${Math.round(bytes / 1e3)} kB`);
const dotted = (parts) => parts.filter(Boolean).join(" · ");

function drawEntry(name, title, meta, [verb, action], menu) {
  const row = stamp(".entry");
  const [act, more] = [find(".act", row), find(".more", row)];
  row.dataset.name = row.title = name;
  find(".title", row).textContent = title;
  find(".meta", row).textContent = dotted(meta);
  Object.assign(act, { textContent: verb, ariaLabel: `${verb} ${title}`, onclick: action });
  Object.assign(more, { ariaLabel: `More for ${title}`, onclick: () => openMenu(more, menu), disabled: !menu.some(Boolean) });
  return row;
}

function deletion({ name, from_hub }) {
  const erase = () => confirm(`Delete ${name} from Hugging Face's cache, which other programs share?`) && ask("delete", { name });
  return from_hub && ["Delete", "trash", erase];
}

function drawModel(model) {
  const { name, title, kind, size, fits_as, is_loaded } = model;
  const owner = model.from_hub ? name.slice(0, -title.length - 1) : model.is_elsewhere && kind !== "remote" && name;
  const changes = fits_as && fits_as !== "exact" && !model.options.includes("int4") ? { weights: fits_as } : {};
  const verb = kind === "remote" ? "Connect" : changes.weights ? `Load as ${fits_as}` : "Load";
  const action = is_loaded ? ["Unload", () => switchBy("unload")] : [verb, () => switchBy("load", { name, changes })];
  const row = drawEntry(name, title, [size && amount(size), KINDS[kind], owner, ...model.options], action, [
    ["Options", "edit", () => editOptions(name)],
    model.is_elsewhere && !is_loaded && ["Remove from the list", "close", () => ask("forget", { name })],
    deletion(model),
  ]);
  const [fit, label] = is_loaded ? ["loaded", "Loaded"] : fits_as === "exact" ? ["fits", "Fits"] : fits_as ? ["tight", `Fits as ${fits_as}`] : ["large", "Too large"];
  say(find(".fit", row), (is_loaded || size) && label);
  row.className = fit;
  return row;
}

function drawAdapter(adapter) {
  const { name, base } = adapter;
  const applied = status.lora ?? [];
  const isApplied = applied.includes(name);
  const lora = isApplied ? applied.filter((other) => other !== name) : [...applied, name];
  const action = [isApplied ? "Remove" : "Apply", () => switchBy("load", { name: status.model, changes: { lora } })];
  const row = drawEntry(name, name, [base && `for ${base}`], action, [deletion(adapter)]);
  find(".act", row).disabled = !listed.models.some((model) => model.is_loaded && model.kind === "transformers");
  say(find(".fit", row), isApplied && "Applied");
  row.className = isApplied ? "loaded" : "";
  return row;
}

function applyFilter() {
  const wanted = find(".filter input").value.trim().toLowerCase();
  for (const row of find(".model-list").children) row.hidden = !row.dataset.name.toLowerCase().includes(wanted);
}

async function refreshLists() {
  const answer = await call("listing");
  if (answer.error) return refuse(answer.error);
  const focused = document.activeElement.closest(".model-list li, .adapter-list li")?.dataset.name;
  listed = answer;
  find(".model-list").replaceChildren(...listed.models.map(drawModel));
  find(".adapter-list").replaceChildren(...listed.adapters.map(drawAdapter));
  find(".model-hint").textContent = `Downloads appear here, and so does what you put in ${listed.model_dir}`;
  find(".adapter-hint").textContent = `Download a PEFT adapter, or put its folder in ${listed.lora_dir}`;
  find(".filter").hidden = listed.models.length < FILTER_FROM && !find(".filter input").value;
  applyFilter();
  findAll(".rows li").find((row) => focused && row.dataset.name === focused)?.querySelector(".act").focus();
}

function remaining(seconds) {
  return seconds < 90 ? `${Math.ceil(seconds)} s left` : seconds < 5400 ? `${Math.round(seconds / 60)} min left` : `${(seconds / 3600).toFixed(1)} h left`;
}

function drawChoice(repository, [file, size]) {
  const button = make("button", { className: "choice", textContent: `${file} · ${amount(size)}` });
  button.onclick = () => ask("discard_download", { name: repository }).then(() => ask("start_download", { name: `${repository}/${file}` }));
  return button;
}

// Rows are kept from one frame to the next, so that a click or the focus is never lost.
function drawDownload({ name, state, done, total, speed, error, choices }) {
  if (!downloadRows.has(name)) downloadRows.set(name, find(".downloads").appendChild(stamp(".download")));
  const row = downloadRows.get(name);
  const files = Object.entries(choices).sort((a, b) => a[1] - b[1]);
  const bytes = total && `${amount(done)} of ${amount(total)}`;
  const meta = { running: [bytes || "Asking for its files", speed && `${amount(speed)}/s`, speed && total && remaining((total - done) / speed)], cancelled: ["Cancelled", bytes], done: ["Downloaded", total && amount(total)], failed: [bytes] };
  find(".title", row).textContent = name;
  find(".meta", row).textContent = files.length ? "Choose one of its files." : dotted(meta[state]);
  Object.assign(find("progress", row), { hidden: !total || state === "done", max: total || 1, value: done, ariaLabel: `Download of ${name}` });
  const canLoad = state === "done" && listed.models.some((model) => model.name === name);
  const actions = {
    running: ["Cancel", () => ask("cancel_download", { name })],
    cancelled: ["Resume", () => ask("start_download", { name })],
    failed: [done ? "Resume" : "Try again", () => ask("start_download", { name })],
    done: ["Load", () => switchBy("load", { name }).then(() => ask("discard_download", { name }))],
  };
  const [verb, onclick] = actions[state];
  Object.assign(find(".act", row), { ariaLabel: `${verb} the download ${name}`, onclick, hidden: files.length || (state === "done" && !canLoad) });
  if (row.className === state) return;
  row.className = state;
  find(".act", row).textContent = verb;
  const discard = state === "done" || (state === "failed" && !done) ? "Dismiss" : "Discard";
  Object.assign(find(".discard", row), { title: discard, ariaLabel: `${discard} ${name}`, hidden: state === "running", onclick: () => ask("discard_download", { name }) });
  say(find(".problem", row), !files.length && error);
  find(".files", row).replaceChildren(...files.map((file) => drawChoice(name, file)));
}

function drawDownloads(downloads) {
  for (const [name, row] of downloadRows) {
    if (!downloads.some((download) => download.name === name) && downloadRows.delete(name)) row.remove();
  }
  downloads.forEach(drawDownload);
}

find(".filter input").addEventListener("input", applyFilter);
