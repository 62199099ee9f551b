// A token's alternatives. The script that uses this defines `conversation()`, and `branchAt({ message, index, rank })`.
const alternatives = find(".alternatives");
let pointed = null; // the token that the arrow keys are at
let askedFrom = null;

const visible = (text) => text.replace(/^ +| +$/g, (spaces) => "␣".repeat(spaces.length)).replaceAll("\n", "↵").replaceAll("\t", "⇥");
const percent = (chance) => (chance === null ? "" : chance < 0.001 ? "<0.1%" : `${(100 * chance).toFixed(1)}%`);
const spelled = ({ kind, text }) => (kind === "end" ? "End of the reply" : visible(text));

function pointAt(token) {
  pointed?.classList.remove("pointed");
  (pointed = token)?.classList.add("pointed");
}

function closeAlternatives() {
  alternatives.hidePopover();
  askedFrom.focus({ preventScroll: true });
}

function choiceButton(choice, isChosen, pick) {
  const button = make("button", { role: "menuitemradio", ariaChecked: isChosen, title: choice.id < 0 ? "" : `Token ${choice.id}`, onclick: pick });
  button.disabled = !pick || choice.kind === "bytes";
  button.style.setProperty("--p", choice.probability ?? 0);
  button.append(make("span", { className: choice.kind, textContent: spelled(choice) }), make("small", { textContent: percent(choice.probability) }));
  return button;
}

function openToken(token) {
  pointAt(token);
  const [message, index] = token.dataset.token?.split(" ").map(Number) ?? [];
  showAlternatives({ message, index }, token, token.closest(".tokens"));
}

// Without a message, the anchor is a token that was typed.
async function showAlternatives({ message, index }, anchor, field) {
  askedFrom = field;
  const { chosen, top = [], error } = message ? await call("alternatives", { conversation: conversation(), message, index }) : {};
  if (error) return notify(error);
  const branch = (rank) => () => {
    closeAlternatives();
    branchAt({ message, index, rank });
  };
  const isChosen = (choice) => choice.id === chosen.id && choice.text === chosen.text;
  const buttons = top.map((choice, rank) => choiceButton(choice, isChosen(choice), branch(rank)));
  if (chosen && !top.some(isChosen)) buttons.push(choiceButton(chosen, true, null));
  find(".note", alternatives).textContent = chosen ? "Pick a token to branch from here" : `${visible(anchor.textContent)}\nTyped, as token ${anchor.dataset.ids}`;
  find(".choices", alternatives).replaceChildren(...buttons);
  find(".row", alternatives).hidden = !chosen;
  find(".anew", alternatives).onclick = branch(null);
  find(".its-receipt", alternatives).onclick = () => {
    closeAlternatives();
    showReceipt(message);
  };
  showBeside(alternatives, anchor);
  (find("[aria-checked=true]:enabled", alternatives) ?? find(".choices :enabled", alternatives))?.focus();
}

// The token that is nearest in the line above or below.
function tokenAcross(tokens, here, step) {
  const { left, top, height } = tokens[here].getClientRects()[0];
  let [best, line] = [null, null];
  for (let at = here + step; tokens[at]; at += step) {
    const box = tokens[at].getClientRects()[0];
    if (Math.abs(box.top - top) < height / 2) continue;
    if (Math.abs(box.top - (line ??= box.top)) > height / 2) break;
    if (!best || Math.abs(box.left - left) < best.distance) best = { at, distance: Math.abs(box.left - left) };
  }
  return best?.at ?? here;
}

root.addEventListener("click", ({ target }) => target.matches(".token") && getSelection().isCollapsed && openToken(target));
root.addEventListener("keydown", (event) => {
  if (!event.target.matches(".tokens") || event.shiftKey || event.ctrlKey || event.metaKey || event.altKey) return;
  const tokens = findAll(".token", event.target);
  const here = tokens.indexOf(pointed);
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (step && tokens.length) {
    const next = here < 0 ? tokens.length - 1 : /Up|Down/.test(event.key) ? tokenAcross(tokens, here, step) : here + step;
    alternatives.hidePopover();
    pointAt(tokens[next] ?? pointed);
    pointed.scrollIntoView({ block: "nearest" });
  } else if (event.key === "Enter" && tokens.length) openToken(tokens.at(here));
  else return;
  event.preventDefault();
});
alternatives.addEventListener("keydown", (event) => walkMenu(event, findAll("button:enabled", alternatives), closeAlternatives));
