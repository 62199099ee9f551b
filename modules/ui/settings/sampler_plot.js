// The plot of the next token's candidates, and of the samplers that remove them.
/** @import { Widget } from "../shared/widget.js" */
/** @import { Candidate, Cut, SamplerPlotServer, Trace } from "./types.d.ts" */
import { find, focusedElement, listen, make, say } from "../shared/dom.js";
import { coalesced, debounced } from "../shared/scheduling.js";
import { visible } from "./visible.js";

/** @param {number} share */
const percent = (share) => (share < 0.001 ? "<0.1%" : `${(share * 100).toFixed(share < 0.0995 ? 1 : 0)}%`);

/** @param {Cut} cut @param {number} index @param {Cut[]} cuts */
function cutRow({ sampler, left, mass }, index, cuts) {
  const cells = [left.toLocaleString(), percent(mass)].map((text) => make("td", {}, text));
  const row = make("tr", {}, make("th", { scope: "row" }, sampler), ...cells);
  row.classList.toggle("removes", index > 0 && left < cuts[index - 1].left);
  return row;
}

/**
 * @param {Widget<unknown>} widget @param {Candidate} candidate
 * @param {number} largest The probability of the longest bar.
 * @param {(token: number) => void} pick
 */
function candidateRow({ clone }, { token, text, before, after, removed_by, ends }, largest, pick) {
  const row = clone("candidate");
  const button = find("button", row);
  const fate = removed_by ? `removed by ${removed_by}` : `${percent(after)} after the samplers`;
  find(".token", row).append(...visible(text));
  find(".before", row).style.width = `${(100 * before) / largest}%`;
  find(".after", row).style.width = `${(100 * after) / largest}%`;
  find(".fate", row).textContent = removed_by ?? percent(after);
  row.classList.toggle("removed", Boolean(removed_by));
  button.title = button.ariaLabel = `${JSON.stringify(text)}: ${percent(before)} from the model, ${fate}`;
  button.dataset.choice = String(token);
  button.ariaDisabled = String(Boolean(removed_by || ends));
  button.onclick = () => removed_by || ends || pick(token);
  return row;
}

/** @param {Widget<SamplerPlotServer>} widget */
export function start(widget) {
  const { page, server, find, findOptional } = widget;
  /** The tokens that the user has stepped through. @type {number[]} */
  let written = [];

  /** @param {number[]} tokens */
  function stepTo(tokens) {
    written = tokens;
    refresh();
  }

  /** @param {Trace} trace */
  function draw({ context, written: text, cuts, candidates }) {
    const focused = focusedElement();
    const hadFocus = find(".drawn").contains(focused);
    const largest = Math.max(...candidates.flatMap(({ before, after }) => [before, after]));
    const pick = (/** @type {number} */ token) => stepTo([...written, token]);
    find(".context").replaceChildren(...visible(context), make("mark", {}, ...visible(text)));
    find("button.step-back").disabled = !written.length;
    find(".cuts tbody").replaceChildren(...cuts.map(cutRow));
    find(".candidates").replaceChildren(...candidates.map((each) => candidateRow(widget, each, largest, pick)));
    if (!hadFocus || focused.matches(".step-back:enabled")) return;
    (findOptional(`[data-choice="${focused.dataset.choice}"]`) ?? find(".candidates button")).focus();
  }

  const refresh = coalesced(async () => {
    if (!find("details").open) return;
    const answer = await server.trace({ conversation: page.conversation, settings: page.settings, written });
    say(find(".lack"), answer.error);
    if (answer.error && written.length) {
      page.notify(answer.error);
      return stepTo(written.slice(0, -1));
    }
    find(".drawn").hidden = Boolean(answer.error);
    if (!answer.error) draw(answer);
  });
  const refreshWhenIdle = debounced(() => page.isBusy || refresh(), 300);

  page.on("settings", debounced(refresh, 60));
  page.on(["conversation", "busy", "model", "options", "saved"], () => {
    written = []; // now and not after the delay, so that a step taken meanwhile stays
    refreshWhenIdle();
  });
  listen(find("details"), "toggle", () => stepTo([]));
  widget.onClick(".step-back", () => stepTo(written.slice(0, -1)));
}
