const comparison = find(".comparison");
const given = find("form", comparison).elements;
const sides = [stamp(".reply-side"), stamp(".reply-side")];
const wins = new Map(); // by preset, until another pair is chosen
let ticket = null;
let decided = null; // the ticket of the last comparison whose pick was counted
let seed;
let isComparing = false;

const presetLabel = (name) => name || "Current settings";
const complain = (error) => say(find(".problem", comparison), error);

function openComparison(names) {
  for (const select of [given.first, given.second]) {
    const chosen = select.options.length ? select.value : select === given.first ? "" : names.find((name) => name !== settings().preset);
    select.replaceChildren(...["", ...names].map((name) => new Option(presetLabel(name), name, false, name === chosen)));
  }
  comparison.showModal();
}

function drawComparison({ busy, sides: results, presets }) {
  sides.forEach((side, index) => {
    const { text, ending, error } = results[index];
    find("h3", side).textContent = side.ariaLabel = presets ? presetLabel(presets[index]) : `Reply ${"AB"[index]}`;
    if (find(".text", side).textContent !== text) find(".text", side).textContent = text;
    find(".ending", side).textContent = error ?? ending;
    find(".ending", side).classList.toggle("problem", Boolean(error));
    find(".prefer", side).hidden = busy || Boolean(presets);
    find(".use", side).hidden = busy || !presets?.[index];
    find(".use", side).onclick = () => usePreset(presets[index]);
  });
  const tally = [...wins].map(([name, count]) => `${presetLabel(name)} ${count}`).join(", ");
  const isSame = !busy && results[0].text && results[0].text === results[1].text;
  find(".score").textContent = [`Seed ${seed}`, isSame && "the two are identical", tally && `your picks: ${tally}`].filter(Boolean).join(" · ");
  find(".tie").hidden = busy || Boolean(presets);
  find(".sides").hidden = false;
}

async function compare() {
  const presets = [given.first.value, given.second.value];
  const texts = { prompt: given.prompt.value, seed: given.seed.value.trim() };
  const switches = { as_message: given.as_message.checked, blind: given.blind.checked };
  await optionsSaved();
  ticket = newTicket();
  sides.forEach((side) => side.classList.remove("preferred"));
  let frame = await call("compare", { ticket, presets, ...texts, ...switches, settings: settings(), conversation: openConversation() });
  ({ seed } = frame);
  complain(frame.error);
  while (!frame.error && frame.busy !== false) {
    frame = await call("follow", { ticket });
    frame.error ? complain(frame.error) : drawComparison(frame);
  }
}

// `index` is null for a tie.
async function vote(index) {
  const voted = ticket;
  const frame = await call("reveal", { ticket });
  if (frame.error) return complain(frame.error);
  if (voted !== ticket || voted === decided) return;
  decided = voted;
  frame.presets.forEach((name, at) => wins.set(name, (wins.get(name) ?? 0) + (at === index)));
  sides[index]?.classList.add("preferred");
  drawComparison(frame);
  find(".run").focus();
}

async function usePreset(preset) {
  const { error } = await applyPreset(preset);
  if (error) return complain(error);
  comparison.close();
}

find("form", comparison).addEventListener("submit", async (event) => {
  event.preventDefault();
  if (isComparing) return call("stop", { ticket });
  [isComparing, find(".run").textContent] = [true, "Stop"];
  await compare();
  [isComparing, find(".run").textContent] = [false, "Compare"];
});
ignoreSecondClicks(comparison);
find(".sides").append(...sides);
sides.forEach((side, index) => find(".prefer", side).addEventListener("click", () => vote(index)));
find(".tie").addEventListener("click", () => vote(null));
for (const select of [given.first, given.second]) select.addEventListener("change", () => wins.clear());
find(".close", comparison).addEventListener("click", () => comparison.close());
comparison.addEventListener("close", () => isComparing && call("stop", { ticket }));
