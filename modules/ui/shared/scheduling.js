// Helpers that order, pace and supersede asynchronous work.

/** @param {number} delay */
export const sleep = (delay) => new Promise((resolve) => setTimeout(resolve, delay));

/**
 * Return a function that runs `action` once no call has come for `delay` ms.
 * @param {() => unknown} action @param {number} delay
 */
export function debounced(action, delay) {
  let timer = 0;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, delay);
  };
}

/**
 * Return a function that runs steps one after another. A step that throws is reported, and the later ones still run.
 * @returns {<T>(step: () => T | Promise<T>) => Promise<T | void>}
 */
export function serialQueue() {
  /** @type {Promise<unknown>} */
  let last = Promise.resolve();
  return (step) => {
    const result = last.then(step).catch(reportError);
    last = result;
    return result;
  };
}

/**
 * Return a function that runs one `action` at a time. Calls that come meanwhile run it once more, after `pause()` ms.
 * @param {() => Promise<unknown>} action
 */
export function coalesced(action, pause = () => 0) {
  let isRunning = false;
  let isWanted = false;
  return async () => {
    isWanted = true;
    if (isRunning) return;
    for (isRunning = true; isWanted; await sleep(pause())) {
      isWanted = false;
      await action().catch(reportError);
    }
    isRunning = false;
  };
}

/** Tells the newest of several overlapping requests from those whose answers are stale. */
export class Latest {
  #count = 0;

  /** Supersede the earlier requests. Returns a function that tells whether this one is still the newest. */
  begin() {
    const mine = ++this.#count;
    return () => mine === this.#count;
  }

  cancel() {
    this.#count++;
  }
}

/** How long to wait before a request that got no answer is sent again. */
export const RETRY_MS = 1500;
