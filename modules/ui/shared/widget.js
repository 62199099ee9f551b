/** @import { PageState } from "./page_state.js" */
/** @import { Found, Sentence } from "./types.d.ts" */
import { find, findAll, findOptional } from "./dom.js";

/** @type {Sentence} */
export const NO_ANSWER = "The server does not answer. Your text is still here: try again when it is back.";

export const newRequestId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

/**
 * What a widget's `start` is given: the page's state, its own elements, and its Python's server functions.
 * The functions that are fields may be destructured.
 * @template [Server=object]
 */
export class Widget {
  /** The last unanswered call of each server function. @type {Map<string, {json: string, requestId: string}>} */
  #unanswered = new Map();

  /**
   * @param {PageState} page @param {string} id @param {HTMLElement} element
   * @param {Map<string, (intent: object) => Promise<object | null>>} functions
   */
  constructor(page, id, element, functions) {
    this.page = page;
    this.id = id;
    this.element = element;
    const methods = [...functions].map(([name, send]) => [name, (intent = {}) => this.#call(name, send, intent)]);
    /** Each answers with an object, which has an `error` if the call failed. @type {Server} */
    this.server = Object.fromEntries(methods);
  }

  /** @type {<S extends string>(selector: S) => Found<S>} */
  find = (selector) => find(selector, this.element);

  /** @type {<S extends string>(selector: S) => Found<S> | null} */
  findOptional = (selector) => findOptional(selector, this.element);

  /** @type {<S extends string>(selector: S) => Found<S>[]} */
  findAll = (selector) => findAll(selector, this.element);

  /** Clone the content of the <template> that has this class. @param {string} name */
  clone = (name) => /** @type {HTMLElement} */ (find("*", this.find(`template.${name}`).content).cloneNode(true));

  /** @param {string} selector @param {() => unknown} handle */
  onClick = (selector, handle) => this.find(selector).addEventListener("click", () => handle());

  /**
   * Like `onClick`, but a double click counts once: its second click may land on a button that replaced this one.
   * @param {string} selector @param {() => unknown} handle
   */
  onSingleClick = (selector, handle) => {
    this.find(selector).addEventListener("click", (event) => event.detail > 1 || handle());
  };

  /** Treat every later call as a new request, even if it repeats one that was never answered. */
  forgetUnanswered() {
    this.#unanswered.clear();
  }

  /**
   * A call that repeats an unanswered one reuses its request id, so that the server applies it once.
   * @param {string} name @param {(intent: object) => Promise<object | null>} send @param {object} intent
   */
  async #call(name, send, intent) {
    const json = JSON.stringify(intent);
    const earlier = this.#unanswered.get(name);
    const attempt = earlier?.json === json ? earlier : { json, requestId: newRequestId() };
    this.#unanswered.set(name, attempt);
    const answer = await send({ request_id: attempt.requestId, folder: this.page.folder, ...intent });
    if (answer && this.#unanswered.get(name) === attempt) this.#unanswered.delete(name);
    return answer ?? { error: NO_ANSWER };
  }
}
