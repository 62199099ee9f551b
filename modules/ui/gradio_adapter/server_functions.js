// Calls a `gr.HTML` component's `server_functions`.

/**
 * Wrap each function so that a failure gives null. Gradio's client either rejects, or resolves to nothing.
 * It passes a single argument to Python as it is, and would pass any other number of them as a list.
 * @param {Record<string, (argument: object) => Promise<object | undefined>>} server
 * @returns {Map<string, (intent: object) => Promise<object | null>>}
 */
export function serverFunctions(server) {
  /** @param {string} name */
  const caller = (name) => async (/** @type {object} */ intent) =>
    (await server[name](intent).catch(() => null)) ?? null;
  return new Map(Object.keys(server).map((name) => [name, caller(name)]));
}
