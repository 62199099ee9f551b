// The dialog that shows how a reply was made, replays it, and copies its request as code.
/** @import { Widget } from "../shared/widget.js" */
/** @import { LoomHost, LoomServer, Receipt, ReplayFrame, ReplyPlace } from "./types.d.ts" */
import { find, findAll, listen, make, say, scrollToBottom } from "../shared/dom.js";
import { counted, dotted } from "../shared/drawing.js";
import { newRequestId } from "../shared/widget.js";
import { copy } from "../transfers.js";

/** @param {HTMLElement} dialog @param {Receipt} receipt */
function drawReceipt(dialog, receipt) {
  const { seed, ...others } = receipt.settings;
  const facts = {
    Model: receipt.model,
    Revision: receipt.revision,
    Setup: receipt.description,
    Written: new Date(receipt.created * 1000).toLocaleString(),
    Seed: seed,
    Settings: dotted(Object.entries(others).map(([name, value]) => `${name} ${value}`)),
    Extensions: receipt.extensions.join(", "),
    "Thinking budget":
      receipt.thinking !== null && `${counted(receipt.thinking, "token")}, which the copied code leaves out`,
    Prompt: receipt.purged,
  };
  const rows = Object.entries(facts).flatMap(([name, value]) =>
    value ? [make("dt", {}, name), make("dd", {}, value)] : [],
  );
  find("dl", dialog).replaceChildren(...rows);
  find("pre", dialog).textContent = receipt.prompt_text;
  find("pre", dialog).hidden = Boolean(receipt.purged);
  for (const button of findAll("footer button", dialog)) button.disabled = Boolean(receipt.purged);
}

/** @param {HTMLElement} section @param {Partial<ReplayFrame>} frame */
function drawReplay(section, { done, same = "", then = "", now = "", changes = [] }) {
  const departs = Boolean(then || now);
  const verdict = departs
    ? `The replay departs after ${counted([...same].length, "character")}.`
    : "The replay gives the same text.";
  section.hidden = false;
  section.classList.toggle("departs", departs);
  find(".verdict", section).textContent = done || departs ? verdict : "Replaying…";
  say(find(".note", section), changes.join("\n"));
  find(".same", section).textContent = same;
  find("del", section).textContent = then;
  find("ins", section).textContent = now;
  scrollToBottom(find(".verbatim", section));
  section.scrollIntoView({ block: "nearest" });
}

/**
 * Run the dialog. Returns a function that opens it for a message.
 * @param {Widget<LoomServer>} widget @param {LoomHost} host
 */
export function receiptDialog(widget, host) {
  const { page, server } = widget;
  const dialog = widget.find("dialog.receipt");
  const replayed = find(".replayed", dialog);
  /** The request id of the replay that is being shown. @type {string | null} */
  let replaying = null;

  /** @param {ReplyPlace} reply */
  async function replay(reply) {
    const requestId = newRequestId();
    replaying = requestId;
    drawReplay(replayed, {});
    let { error } = await server.replay({ ...reply, request_id: requestId });
    while (!error) {
      const frame = await server.replayed({ request_id: requestId, stop: replaying !== requestId });
      error = frame.error;
      if (replaying === requestId && !frame.error) drawReplay(replayed, frame);
      if (frame.done) break;
    }
    if (replaying !== requestId) return;
    say(find(".problem", dialog), error);
    replayed.hidden = Boolean(error);
    replaying = null;
  }

  listen(dialog, "close", () => (replaying = null));
  widget.onClick(".receipt .close", () => dialog.close());
  return async (/** @type {number} */ message) => {
    const reply = { conversation: host.id, message };
    const receipt = await server.receipt({ ...reply, origin: new URL(".", document.baseURI).href.slice(0, -1) });
    if (receipt.error) return page.notify(receipt.error);
    drawReceipt(dialog, receipt);
    for (const button of findAll("[data-language]", dialog)) {
      button.onclick = () => copy(page, receipt.code?.[String(button.dataset.language)] ?? "");
    }
    find(".replay", dialog).onclick = () => replaying || replay(reply);
    replayed.hidden = true;
    say(find(".problem", dialog), null);
    dialog.showModal();
    scrollToBottom(find("pre", dialog));
  };
}
