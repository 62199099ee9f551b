// How a reply was made, its replay, and its request as code.
const receipt = find("dialog.receipt");
const replayed = find(".replayed", receipt);
let replaying = null;

async function showReceipt(message) {
  const asking = { conversation: conversation(), message };
  const kept = await call("receipt", { ...asking, origin: location.origin });
  if (kept.error) return notify(kept.error);
  const { seed, ...others } = kept.settings;
  const facts = {
    Model: kept.model,
    Revision: kept.revision,
    Setup: kept.description,
    Written: new Date(kept.created * 1000).toLocaleString(),
    Seed: seed,
    Settings: Object.entries(others).map(([name, value]) => `${name} ${value}`).join(" · "),
    Extensions: kept.extensions.join(", "),
    "Thinking budget": kept.thinking !== null && `${counted(kept.thinking, "token")}, which the copied code leaves out`,
    Prompt: kept.purged,
  };
  const rows = Object.entries(facts).filter(([, value]) => value);
  find("dl", receipt).replaceChildren(...rows.flatMap(([name, value]) => [make("dt", { textContent: name }), make("dd", { textContent: value })]));
  find("pre", receipt).textContent = kept.prompt_text;
  find("pre", receipt).hidden = Boolean(kept.purged);
  for (const button of findAll("footer button", receipt)) button.disabled = Boolean(kept.purged);
  for (const button of findAll("[data-language]", receipt)) button.onclick = () => copy(kept.code[button.dataset.language]);
  find(".replay", receipt).onclick = () => replaying || replay(asking);
  replayed.hidden = true;
  say(find(".problem", receipt), null);
  receipt.showModal();
  find("pre", receipt).scrollTop = find("pre", receipt).scrollHeight;
}

function drawReplay({ done, same, then, now, changes }) {
  const departs = Boolean(then || now);
  const verdict = departs ? `The replay departs after ${counted([...same].length, "character")}.` : "The replay gives the same text.";
  replayed.hidden = false;
  replayed.classList.toggle("departs", departs);
  find(".verdict", replayed).textContent = done || departs ? verdict : "Replaying…";
  say(find(".note", replayed), changes.join("\n"));
  for (const [part, text] of Object.entries({ ".same": same, del: then, ins: now })) find(part, replayed).textContent = text;
  find(".verbatim", replayed).scrollTop = find(".verbatim", replayed).scrollHeight;
  replayed.scrollIntoView({ block: "nearest" });
}

async function replay(asking) {
  const ticket = (replaying = Math.random());
  drawReplay({ same: "", then: "", now: "", changes: [] });
  let state = await call("replay", { ...asking, ticket });
  while (!state.error && !state.done) {
    state = await call("replayed", { ticket, stop: replaying !== ticket });
    if (replaying === ticket && !state.error) drawReplay(state);
  }
  if (replaying !== ticket) return;
  say(find(".problem", receipt), state.error);
  replayed.hidden = Boolean(state.error);
  replaying = null;
}

receipt.addEventListener("close", () => (replaying = null));
find(".close", receipt).addEventListener("click", () => receipt.close());
