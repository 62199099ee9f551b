const POLL_MS = 600;
const card = find(".current");
let status = {};
let listedFor; // what the lists were drawn for
let timer;
let polls = 0;

function refuse(error) {
  say(find(".refusal"), error);
  if (error) find(".refusal").scrollIntoView({ block: "nearest" });
}

async function ask(name, intent) {
  const { error } = await call(name, intent);
  refuse(error);
  listedFor = null;
  await poll();
  return !error;
}

function watchSwitch() {
  find(".shelf").scrollTo({ top: 0 });
  announce("switch");
  poll();
}

async function switchBy(name, intent) {
  if (await ask(name, intent)) watchSwitch();
}

function drawMemory(place, usage) {
  place.hidden = !usage;
  if (!usage) return;
  const { ours, free, total } = usage;
  find("b", place).textContent = amount(ours);
  find(".note", place).textContent = `${amount(free)} free of ${amount(total)}`;
  [ours, Math.max(total - free - ours, 0)].forEach((size, index) => (findAll("i", place)[index].style.width = `${(100 * size) / total}%`));
}

function drawSpeed({ now, decode, prompt }) {
  const speed = now.length ? now.reduce((sum, each) => sum + each) : decode;
  const when = now.length > 1 ? `now, in ${now.length} replies` : now.length ? "now" : decode ? "in the last reply" : "no reply yet";
  find(".speed b").textContent = speed ? `${speed.toFixed(1)} tokens/s` : "–";
  find(".speed .note").textContent = [when, prompt && `reads ${Math.round(prompt).toLocaleString()} tokens/s`].filter(Boolean).join("\n");
}

function drawCard() {
  const { state, name, label, description, failure, previous, fraction, draft, context } = status;
  const isWorking = state === "loading" || state === "downloading";
  card.dataset.state = state;
  find("h2", card).textContent = name || "No model is loaded";
  find(".description").textContent = description ?? (state === "absent" ? "Load one from the list, or download one." : label);
  find("progress", card).hidden = !isWorking;
  fraction == null ? find("progress", card).removeAttribute("value") : (find("progress", card).value = fraction);
  if (find(".failure").textContent !== (failure ?? "")) say(find(".failure"), failure);
  say(find(".back"), previous && `Go back to ${previous}`);
  find(".cancel-load").hidden = state !== "downloading";
  find(".own-options").hidden = !["ready", "failed"].includes(state);
  find(".unload").hidden = state !== "ready";
  find(".suggestion").hidden = !draft;
  find(".suggestion span").textContent = `${draft} can guess ahead for this model: the same text, usually sooner.`;
  find(".context b").textContent = state !== "ready" ? "–" : context ? `${context.toLocaleString()} tokens` : "No known limit";
  drawMemory(find(".memory"), status.memory);
  drawMemory(find(".gpu"), status.gpu);
  drawSpeed(status.speed);
}

// Only while the tab shows.
async function poll() {
  clearTimeout(timer);
  if (!card.offsetParent) return;
  const mine = ++polls;
  const answer = await call("status");
  if (mine !== polls) return;
  timer = setTimeout(poll, POLL_MS);
  if (answer.error) return (find(".description").textContent = "The server does not answer.");
  if (status.state && answer.state !== status.state) announce("switch");
  status = answer;
  drawCard();
  drawDownloads(status.downloads);
  const situation = JSON.stringify([status.state, status.loads, status.downloads.filter((each) => each.state === "done").length]);
  if (situation === listedFor) return;
  listedFor = situation;
  await refreshLists();
  drawDownloads(status.downloads);
}

function arrive() {
  listedFor = null;
  poll();
}

find(".back").addEventListener("click", () => switchBy("go_back"));
find(".unload").addEventListener("click", () => switchBy("unload"));
find(".cancel-load").addEventListener("click", () => ask("cancel_load"));
find(".own-options").addEventListener("click", () => editOptions(status.model));
find(".suggestion button").addEventListener("click", () => switchBy("load", { name: status.model, changes: { draft_model: status.draft } }));
find(".fetch").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (await ask("start_download", { name: event.target.source.value })) event.target.reset();
});
window.addEventListener("focus", arrive);
new IntersectionObserver((entries) => entries.at(-1).isIntersecting && arrive()).observe(find(".models"));
