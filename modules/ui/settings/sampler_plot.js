const fold = find("details");
let written = []; // the tokens that the user has stepped through

function percent(share) {
  return share < 0.001 ? "<0.1%" : `${(share * 100).toFixed(share < 0.0995 ? 1 : 0)}%`;
}

function drawCut({ sampler, left, mass }, index, cuts) {
  const cells = [left.toLocaleString(), percent(mass)].map((textContent) => make("td", { textContent }));
  const row = withChildren("tr", {}, [make("th", { scope: "row", textContent: sampler }), ...cells]);
  row.classList.toggle("removes", index > 0 && left < cuts[index - 1].left);
  return row;
}

function drawCandidate({ token, text, before, after, removed_by, ends }, longest) {
  const row = stamp(".candidate");
  const button = find("button", row);
  find(".token", row).append(...visible(text));
  find(".before", row).style.width = `${(100 * before) / longest}%`;
  find(".after", row).style.width = `${(100 * after) / longest}%`;
  find(".fate", row).textContent = removed_by ?? percent(after);
  row.classList.toggle("removed", Boolean(removed_by));
  button.title = `${JSON.stringify(text)}: ${percent(before)} from the model, ${removed_by ? `removed by ${removed_by}` : `${percent(after)} after the samplers`}`;
  button.ariaLabel = button.title;
  button.dataset.choice = token;
  button.ariaDisabled = Boolean(removed_by || ends);
  button.onclick = () => removed_by || ends || step([...written, token]);
  return row;
}

function step(tokens) {
  written = tokens;
  refresh();
}

const refresh = oneAtATime(async () => {
  if (!fold.open) return;
  const answer = await call("trace", { conversation: openConversation(), settings: settings(), written });
  say(find(".lack"), answer.error);
  if (answer.error && written.length) {
    notify(answer.error);
    return step(written.slice(0, -1));
  }
  find(".drawn").hidden = Boolean(answer.error);
  if (answer.error) return;
  const hadFocus = find(".drawn").contains(document.activeElement);
  const focused = document.activeElement.dataset.choice;
  const longest = Math.max(...answer.candidates.flatMap(({ before, after }) => [before, after]));
  find(".context").replaceChildren(...visible(answer.context), withChildren("mark", {}, visible(answer.written)));
  find(".step-back").disabled = !written.length;
  find(".cuts tbody").replaceChildren(...answer.cuts.map(drawCut));
  find(".candidates").replaceChildren(...answer.candidates.map((candidate) => drawCandidate(candidate, longest)));
  if (hadFocus && !document.activeElement.matches(".step-back:enabled")) (find(`[data-choice="${focused}"]`) ?? find(".candidates button")).focus();
});

const refreshWhenIdle = debounced(() => document.querySelector(".mode.busy") || refresh(), 300);

// The steps go at once, so that one taken during the wait stays.
function restart() {
  written = [];
  refreshWhenIdle();
}

hear("settings", debounced(refresh, 60));
for (const change of ["conversation", "busy", "model", "options", "saved"]) hear(change, restart);
fold.addEventListener("toggle", () => step([]));
find(".step-back").addEventListener("click", () => step(written.slice(0, -1)));
