const SOURCES = { field: "From the field", template: "From the chat's template and names", preset: "From the preset" };
const HUES = [25, 255, 145, 305, 80, 200];
let others = [];
let isStale = false;

const quoted = (stop) => JSON.stringify(stop);

function drawChip([stop, source], hue, isMatched) {
  const chip = withChildren("li", { className: `chip ${source}`, title: `${quoted(stop)}. ${SOURCES[source]}.` }, visible(stop));
  chip.style.setProperty("--hue", hue);
  chip.classList.toggle("matched", isMatched);
  return chip;
}

function drawText({ pieces, winner }, title, hues) {
  const nodes = pieces.map(({ text, stops, kept }) => {
    if (!stops.length) return make("span", { className: kept ? "" : "lost", textContent: text });
    const mark = withChildren("mark", { title: stops.map(quoted).join(", ") }, [...visible(text), text.endsWith("\n") ? "\n" : ""]);
    mark.style.setProperty("--hue", hues.get(stops.includes(winner) ? winner : stops[0]));
    return mark;
  });
  nodes[pieces.findIndex((piece) => !piece.kept)]?.classList.add("cut");
  const caption = make("figcaption", { className: "note", textContent: `${title}: ${winner === null ? "no stop would cut it now" : `would end at ${quoted(winner)}`}` });
  return withChildren("figure", {}, [caption, withChildren("pre", { tabIndex: 0, ariaLabel: title }, nodes)]);
}

function scrollToCuts() {
  for (const cut of findAll("pre .cut")) cut.parentNode.scrollTop = cut.offsetTop - 48;
}

const inspect = oneAtATime(async () => {
  const field = settings().custom_stopping_strings ?? "";
  const conversation = find("details").open ? openConversation() : null;
  const { mistake, stops = [], texts = [], ended_at, error } = await call("inspect", { field, others, conversation });
  const hues = new Map(stops.map(([stop], index) => [stop, HUES[index % HUES.length]]));
  const matched = new Set([ended_at, ...texts.flatMap(({ pieces }) => pieces.flatMap((piece) => piece.stops))]);
  const chips = stops.map((stop) => drawChip(stop, hues.get(stop[0]), matched.has(stop[0])));
  const firstOther = stops.findIndex(([, source]) => source !== "field");
  if (firstOther >= 0) chips.splice(firstOther, 0, make("li", { className: "note", textContent: `From the ${[...new Set(others.map(([, source]) => source))].join(" and ")}:` }));
  find(".chips").replaceChildren(...chips);
  find(".mistake").hidden = !mistake;
  if (mistake) find(".mistake").replaceChildren(mistake[0], withChildren("mark", {}, visible(mistake[1])), mistake[2]);
  const titles = texts.length > 1 ? ["Raw text", "After extensions"] : ["Reply"];
  find(".texts").replaceChildren(...texts.map((text, index) => drawText(text, titles[index], hues)));
  const lacking = mistake ? "Correct the field first." : "There is no reply here yet.";
  say(find(".verdict"), error ?? (texts.length ? ended_at && `It ended at ${quoted(ended_at)}, which was left out.` : lacking));
  scrollToCuts();
});

const refresh = oneAtATime(async () => {
  const chat = openKind() === "chat" ? openChat() : null;
  ({ others = [] } = await call("other_stops", { preset: settings().preset ?? null, chat }));
  await inspect();
});

// Not while a reply begins: writing the prompt again would delay its first token.
const refreshSoon = debounced(() => (isStale = Boolean(document.querySelector(".mode.busy"))) || refresh(), 250);
hear("settings", (names) => (names.includes("preset") ? refreshSoon() : names.includes("custom_stopping_strings") && inspect()));
for (const change of ["conversation", "model", "options", "files"]) hear(change, refreshSoon);
hear("busy", () => document.querySelector(".mode.busy") || (isStale ? refreshSoon() : find("details").open && inspect()));
hear("saved", () => find("details").open && inspect());
find("details").addEventListener("toggle", inspect);
refreshSoon();
