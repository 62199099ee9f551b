/** @import { Widget } from "../shared/widget.js" */
/** @import { Action, ActionIntent, Listing, ModelsServer, Status } from "./types.d.ts" */
import { say } from "../shared/dom.js";
import { Latest } from "../shared/scheduling.js";
import { NO_ANSWER } from "../shared/widget.js";

const POLL_MS = 600;

/** The server's models as the Model tab knows them. It polls while the tab is shown, and sends the tab's actions. */
export class ModelsState {
  /** @type {Status | null} */
  status = null;
  /** @type {Listing} */
  listing = { models: [], adapters: [], model_dir: "", lora_dir: "" };
  /** The situation for which the listing was fetched. @type {string | null} */
  #listedFor = null;
  /** The situation in which each error that is shown came. @type {Map<HTMLElement, string>} */
  #errors = new Map();
  #listings = new Latest();
  #isOffline = false;
  #timer = 0;
  #sentPolls = 0;
  #newestAnsweredPoll = 0;
  #widget;
  #view;

  /** @param {Widget<ModelsServer>} widget @param {{drawStatus(status: Status): void, drawListing(): void}} view */
  constructor(widget, view) {
    this.#widget = widget;
    this.#view = view;
  }

  /** All that the listing depends on. */
  get #situation() {
    const { state, switches, loads, removals, downloads = [] } = this.status ?? {};
    const downloaded = downloads.filter((each) => each.state === "done").map((each) => each.name);
    return JSON.stringify([state, switches, loads, removals, downloaded]);
  }

  /** Show an error until the situation changes. @param {HTMLElement} place @param {string | null} [error] */
  showError(place, error) {
    if (error) this.#errors.set(place, this.#situation);
    else this.#errors.delete(place);
    say(place, error);
  }

  /** Show an error above the lists. @param {string | null} [error] */
  showRefusal(error) {
    const place = this.#widget.find(".refusal");
    this.showError(place, error);
    if (error) place.scrollIntoView({ block: "nearest" });
  }

  /** Send an action, and return whether it succeeded. @param {Action} action @param {ActionIntent} [intent] */
  async send(action, intent) {
    const outcome = () =>
      JSON.stringify([this.#situation, this.status?.downloads.map((each) => [each.name, each.state])]);
    const before = outcome();
    const { error } = await this.#widget.server[action]({ seen: this.status?.switches, ...intent });
    this.showRefusal(null);
    await this.#poll();
    const hasFailed = error === NO_ANSWER ? outcome() === before : Boolean(error); // only the answer may have been lost
    if (hasFailed) this.showRefusal(error);
    return !hasFailed;
  }

  /**
   * Send an action that switches the model, and return whether it began.
   * @param {Action} action @param {ActionIntent} [intent]
   */
  async switchModel(action, intent) {
    const hasBegun = await this.send(action, intent);
    if (hasBegun) this.watchSwitch();
    return hasBegun;
  }

  watchSwitch() {
    this.#widget.find(".shelf").scrollTo({ top: 0 });
    this.#widget.page.emit("switch");
    this.#poll();
  }

  /** Fetch the status and the listing anew. */
  refresh() {
    this.#listedFor = null;
    this.#poll();
  }

  async #poll() {
    const { page, server, find } = this.#widget;
    clearTimeout(this.#timer);
    if (!find(".current").offsetParent) return;
    const mine = ++this.#sentPolls;
    const answer = await server.status();
    if (mine < this.#newestAnsweredPoll) return;
    this.#newestAnsweredPoll = mine;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#poll(), POLL_MS);
    const [old, wasOffline] = [this.status, this.#isOffline];
    this.#isOffline = Boolean(answer.error);
    if (answer.error) return say(find(".description"), "The server does not answer.");
    if (old && (answer.state !== old.state || answer.switches !== old.switches)) page.emit("switch");
    this.status = answer;
    for (const [place, situation] of this.#errors)
      if (wasOffline || situation !== this.#situation) this.showError(place, null);
    this.#view.drawStatus(answer);
    this.#view.drawListing();
    if (wasOffline || this.#situation !== this.#listedFor) this.#fetchListing();
  }

  async #fetchListing() {
    this.#listedFor = this.#situation;
    const isLatest = this.#listings.begin();
    const answer = await this.#widget.server.listing();
    if (!isLatest()) return;
    if (answer.error) {
      this.#listedFor = null; // so that the next poll asks again
      return;
    }
    this.listing = answer;
    this.#view.drawListing();
  }
}
