/** @import { Mode } from "./mode.js" */
/** @import { FollowingServer, Progress } from "./types.d.ts" */
/** @import { Widget } from "./widget.js" */
import { Latest, RETRY_MS, sleep } from "./scheduling.js";
import { NO_ANSWER, newRequestId } from "./widget.js";

const NOT_RECEIVED = "That did not reach the server. Your text is still here: try again.";

/**
 * @template Frame
 * @typedef {object} View The chat or document that a follower serves.
 * @property {number | null} id
 * @property {() => object} place What the browser has of it, which the server needs to make the next frame.
 * @property {(frame: Frame) => void} draw
 */

/**
 * Requests a reply, and polls for its frames until it ends. See following.py.
 * @template {Progress} Frame
 */
export class ReplyFollower {
  /** The id of the request whose reply may yet fail. @type {string | null} */
  awaited = null;
  /** Settles when the last request for a reply has its answer. @type {Promise<void> | null} */
  requesting = null;
  /** The requests that are answered with a frame. Only the newest one's is drawn. */
  requests = new Latest();
  #polls = new Latest();
  /** The request for a reply that got no answer. @type {{json: string, requestId: string} | null} */
  #lost = null;
  #widget;
  #mode;
  #view;

  /**
   * @param {Widget<FollowingServer<Frame | Progress>>} widget @param {Mode} mode @param {View<Frame | Progress>} view
   */
  constructor(widget, mode, view) {
    this.#widget = widget;
    this.#mode = mode;
    this.#view = view;
  }

  /**
   * Request a reply, and return the request's id. A request that is sent again with the same id begins no second reply.
   * @param {object} intent @param {string} [earlierId]
   */
  request(intent, earlierId) {
    const json = JSON.stringify(intent);
    const requestId = earlierId ?? (this.#lost?.json === json ? this.#lost.requestId : newRequestId());
    this.#mode.setBusy(true);
    this.#mode.showProblem(null);
    this.stopPolling();
    this.awaited = requestId;
    this.requesting = this.#generate(intent, json, requestId);
    return requestId;
  }

  /** @param {object} intent @param {string} json @param {string} requestId */
  async #generate(intent, json, requestId) {
    const { page, server } = this.#widget;
    const isLatest = this.requests.begin();
    const frame = (await page.saveOptions())
      ? await server.generate({ ...intent, request_id: requestId, settings: page.settings })
      : { error: NO_ANSWER };
    if (frame.error === NO_ANSWER) this.#lost = { json, requestId };
    if (isLatest()) this.receive(frame);
  }

  async stopReply() {
    const place = this.#view.place();
    await this.requesting; // or else the stop could overtake the request
    this.#widget.server.stop(place);
  }

  /** Draw a frame, and poll for the next if the reply goes on. @param {Frame | Progress} frame */
  receive(frame) {
    this.#mode.setBusy(Boolean(frame.busy));
    if (frame.error) this.#mode.showProblem(frame.error);
    if (frame.error === NO_ANSWER) return void this.poll(); // to learn whether the request arrived
    this.#lost = null;
    this.#widget.forgetUnanswered(); // the user has seen this frame, so a repeated action is meant as a new one
    if (this.awaited && frame.request_id === this.awaited && !frame.busy) {
      this.#mode.showProblem(frame.failure);
      this.awaited = null;
    }
    if (frame.is_deleted !== undefined) this.#mode.drawDeleted(frame.is_deleted);
    this.#view.draw(frame);
    this.stopPolling();
    if (frame.busy) this.poll(frame);
  }

  /** Fetch the frame after the given one, and keep trying while the server does not answer. @param {Progress} seen */
  async poll({ version, live } = {}) {
    const isLatest = this.#polls.begin();
    while (isLatest() && this.#view.id) {
      const frame = await this.#widget.server.follow({ ...this.#view.place(), version, live });
      if (!isLatest()) return;
      if (frame.error !== NO_ANSWER) {
        const neverArrived = this.#lost && frame.request_id !== this.#lost.requestId && !frame.stored;
        if (this.#mode.problem === NO_ANSWER) this.#mode.showProblem(neverArrived ? NOT_RECEIVED : null);
        return this.receive(frame);
      }
      this.#mode.showProblem(NO_ANSWER);
      await sleep(RETRY_MS);
    }
  }

  stopPolling() {
    this.#polls.cancel();
  }
}

/** Say how far the prefill is. @param {Progress} frame */
export const readingLabel = ({ prefilled }) => (prefilled ? `Reading… ${Math.floor(100 * prefilled)}%` : "Reading…");
