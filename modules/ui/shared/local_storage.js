// JSON values in the browser's localStorage.

/** Store a value. Returns false if there was no room. @param {string} key @param {unknown} value */
export function storeLocally(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** Return the stored value, or null if it is missing or damaged. @param {string} key @returns {unknown} */
export function loadLocally(key) {
  try {
    return JSON.parse(localStorage.getItem(key) ?? "null");
  } catch {
    return null;
  }
}

/**
 * Read a stored request, whose id 0.1.0 kept under `ticket`.
 * @template {{request_id: string}} Stored @param {Stored & {ticket?: string}} stored @returns {Stored}
 */
export const withRequestId = (stored) => ({ ...stored, request_id: stored.ticket ?? stored.request_id });
