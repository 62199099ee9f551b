const POLL_MS = 600;
const card = find(".current");
let status = {};
let listedFor; // the situation that the lists were drawn for
let refusedIn; // the situation in which the last refusal came
let isOffline = false;
let timer;
let polls = 0;
let drawnPoll = 0;

// What the lists depend on. A refusal holds no longer than it does.
const situation = () => JSON.stringify([status.state, status.switches, status.loads, status.removals, status.downloads?.filter((each) => each.state === "done").map((each) => each.name)]);

function refuse(error) {
  refusedIn = situation();
  say(find(".refusal"), error);
  if (error) find(".refusal").scrollIntoView({ block: "nearest" });
}

// `seen` lets the server tell a repeat, and a tab that is behind.
async function ask(name, intent) {
  const outcome = () => JSON.stringify([situation(), status.downloads?.map((each) => [each.name, each.state])]);
  const before = outcome();
  const { error } = await call(name, { seen: status.switches, ...intent });
  refuse(null);
  await poll();
  const hasFailed = error === NO_ANSWER ? outcome() === before : Boolean(error); // the answer alone may have been lost
  if (hasFailed) refuse(error);
  return !hasFailed;
}

function watchSwitch() {
  find(".shelf").scrollTo({ top: 0 });
  announce("switch");
  poll();
}

async function switchBy(name, intent) {
  const hasBegun = await ask(name, intent);
  if (hasBegun) watchSwitch();
  return hasBegun;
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
  update(find(".failure"), failure);
  update(find(".back"), previous && `Go back to ${previous}`);
  find(".cancel-load").hidden = state !== "downloading";
  find(".own-options").hidden = !["ready", "failed"].includes(state);
  update(find(".unload"), { ready: "Unload", failed: "Dismiss" }[state]);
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
  if (mine < drawnPoll) return;
  drawnPoll = mine;
  clearTimeout(timer);
  timer = setTimeout(poll, POLL_MS);
  const wasOffline = isOffline;
  isOffline = Boolean(answer.error);
  if (isOffline) return (find(".description").textContent = "The server does not answer.");
  if (status.state && (answer.state !== status.state || answer.switches !== status.switches)) announce("switch");
  status = answer;
  if (wasOffline || situation() !== refusedIn) refuse(null);
  if (wasOffline || situation() !== dialogRefusedIn) refuseInDialog(null);
  drawCard();
  drawLists();
  if (situation() === listedFor && !wasOffline) return;
  listedFor = situation();
  refreshLists();
}

function arrive() {
  listedFor = null;
  poll();
}

find(".back").addEventListener("click", () => switchBy("go_back"));
find(".unload").addEventListener("click", () => switchBy("unload"));
find(".cancel-load").addEventListener("click", () => ask("cancel_load"));
find(".own-options").addEventListener("click", () => editOptions(status.model));
find(".suggestion button").addEventListener("click", () => switchBy("amend", { changes: { draft_model: status.draft } }));
find(".fetch").addEventListener("submit", async (event) => {
  event.preventDefault();
  const { source } = event.target;
  const name = source.value;
  if (!name && status.downloads?.length) return; // a second Enter, after the first has emptied the box
  if ((await ask("start_download", { name })) && source.value === name) source.value = "";
});
find(".fetch").addEventListener("input", () => refuse(null));
ignoreSecondClicks(find(".shelf"));
window.addEventListener("focus", arrive);
new IntersectionObserver((entries) => entries.at(-1).isIntersecting && arrive()).observe(find(".models"));
