/** @import { Widget } from "../shared/widget.js" */
/** @import { Comparison, PresetsServer } from "./types.d.ts" */
import { find, ignoreSecondClicks, listen, say } from "../shared/dom.js";
import { dotted } from "../shared/drawing.js";
import { newRequestId } from "../shared/widget.js";

/** @param {string} name */
const presetLabel = (name) => name || "Current settings";

/** @param {HTMLElement} side @param {number} index @param {Comparison} comparison */
function drawSide(side, index, { busy, sides, presets }) {
  const { text, ending, error } = sides[index];
  find("h3", side).textContent = side.ariaLabel = presets ? presetLabel(presets[index]) : `Reply ${"AB"[index]}`;
  if (find(".text", side).textContent !== text) find(".text", side).textContent = text;
  find(".ending", side).textContent = error ?? ending;
  find(".ending", side).classList.toggle("problem", Boolean(error));
  find(".prefer", side).hidden = busy || Boolean(presets);
  find(".use", side).hidden = busy || !presets?.[index];
}

/**
 * Run the dialog that compares two presets' replies. Returns a function that opens it with the presets' names.
 * @param {Widget<PresetsServer>} widget @param {(preset: string) => Promise<string | void>} applyPreset
 * @returns {(names: string[]) => void}
 */
export function comparisonDialog(widget, applyPreset) {
  const { page, server, onClick } = widget;
  const dialog = widget.find("dialog.comparison");
  const [problem, runButton] = [find(".problem", dialog), find(".run", dialog)];
  const selects = [find("select[name=first]", dialog), find("select[name=second]", dialog)];
  const sides = [widget.clone("reply-side"), widget.clone("reply-side")];
  /** The user's picks by preset, until another pair is chosen. @type {Map<string, number>} */
  const wins = new Map();
  /** @type {{id: string | null, seed?: string, isCounted?: boolean}} */
  let run = { id: null };
  let isRunning = false;

  /** @param {Comparison} comparison */
  function draw(comparison) {
    const { busy, presets, sides: replies } = comparison;
    sides.forEach((side, index) => {
      drawSide(side, index, comparison);
      find(".use", side).onclick = () => presets && use(presets[index]);
    });
    const tally = [...wins].map(([name, count]) => `${presetLabel(name)} ${count}`).join(", ");
    const isSame = !busy && replies[0].text && replies[0].text === replies[1].text;
    const score = [`Seed ${run.seed}`, isSame && "the two are identical", tally && `your picks: ${tally}`];
    find(".score", dialog).textContent = dotted(score);
    find(".tie", dialog).hidden = busy || Boolean(presets);
    find(".sides", dialog).hidden = false;
  }

  async function compare() {
    const choices = {
      presets: selects.map((select) => select.value),
      prompt: find("textarea[name=prompt]", dialog).value,
      seed: find("input[name=seed]", dialog).value.trim(),
      as_message: find("input[name=as_message]", dialog).checked,
      blind: find("input[name=blind]", dialog).checked,
    };
    await page.saveOptions();
    run = { id: newRequestId() };
    for (const side of sides) side.classList.remove("preferred");
    const { settings, conversation } = page;
    const { seed, error } = await server.compare({ request_id: run.id, ...choices, settings, conversation });
    run.seed = seed;
    say(problem, error);
    for (let isBusy = !error; isBusy; ) {
      const frame = await server.follow({ request_id: run.id });
      frame.error ? say(problem, frame.error) : draw(frame);
      isBusy = Boolean(frame.busy);
    }
  }

  /** @param {number | null} index Null for a tie. */
  async function vote(index) {
    const voted = run;
    const frame = await server.reveal({ request_id: run.id });
    if (frame.error) return say(problem, frame.error);
    if (voted !== run || run.isCounted) return;
    run.isCounted = true;
    for (const [at, name] of frame.presets.entries()) wins.set(name, (wins.get(name) ?? 0) + (at === index ? 1 : 0));
    if (index !== null) sides[index].classList.add("preferred");
    draw(frame);
    runButton.focus();
  }

  /** @param {string} preset */
  async function use(preset) {
    const error = await applyPreset(preset);
    error ? say(problem, error) : dialog.close();
  }

  listen(find("form", dialog), "submit", async (event) => {
    event.preventDefault();
    if (isRunning) return server.stop({ request_id: run.id });
    [isRunning, runButton.textContent] = [true, "Stop"];
    await compare();
    [isRunning, runButton.textContent] = [false, "Compare"];
  });
  ignoreSecondClicks(dialog);
  find(".sides", dialog).append(...sides);
  for (const [index, side] of sides.entries()) listen(find(".prefer", side), "click", () => vote(index));
  onClick(".tie", () => vote(null));
  for (const select of selects) listen(select, "change", () => wins.clear());
  onClick(".comparison .close", () => dialog.close());
  listen(dialog, "close", () => isRunning && server.stop({ request_id: run.id }));
  return (names) => {
    const defaults = ["", names.find((name) => name !== page.settings.preset)];
    selects.forEach((select, index) => {
      const chosen = select.options.length ? select.value : defaults[index];
      select.replaceChildren(
        ...["", ...names].map((name) => new Option(presetLabel(name), name, false, name === chosen)),
      );
    });
    dialog.showModal();
  };
}
