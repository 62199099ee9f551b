// Getting data in and out of the page: uploads and downloads (see transfers.py), dropped files and the clipboard.
/** @import { PageState } from "./shared/page_state.js" */
/** @import { Answer } from "./shared/types.d.ts" */
import { listen, make } from "./shared/dom.js";
import { NO_ANSWER } from "./shared/widget.js";

/**
 * @typedef {object} Uploads What each route answers.
 * @property {{name: string, text: string}} attachment
 * @property {{document: number}} document
 * @property {{kind: string, name: string, is_new: boolean, note?: string, chat?: number}} import
 * @property {object} picture
 */
/** @typedef {Record<string, string | number | null>} Query */

/**
 * @param {string} path @param {Query} query @param {RequestInit} [options]
 * @returns {Promise<Answer<{response: Response}>>}
 */
async function transfer(path, query, options) {
  const search = new URLSearchParams(Object.entries(query).map(([name, value]) => [name, String(value)]));
  const response = await fetch(`page/${path}?${search}`, options).catch(() => null);
  if (response?.ok) return { response };
  return { error: (await response?.json().catch(() => null))?.error?.message ?? NO_ANSWER };
}

/**
 * @template {keyof Uploads} P @param {P} path @param {File} file @param {Query} query
 * @returns {Promise<Answer<Uploads[P]>>}
 */
export async function upload(path, file, query = {}) {
  const { response, error } = await transfer(path, { name: file.name, ...query }, { method: "POST", body: file });
  return response ? response.json() : /** @type {Answer<Uploads[P]>} */ ({ error });
}

/** @param {PageState} page @param {string} path @param {Query} query */
export async function download(page, path, query) {
  const { response, error } = await transfer(path, query);
  if (error) return page.notify(error);
  const name = decodeURIComponent(response.headers.get("Content-Disposition")?.split("''")[1] ?? "");
  const href = URL.createObjectURL(await response.blob());
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * Handle the files that are dropped on a zone, or chosen with a button. The file input must follow the button.
 * @param {HTMLElement} button @param {HTMLElement} zone @param {(files: File[]) => unknown} handle
 */
export function onFiles(button, zone, handle) {
  const input = /** @type {HTMLInputElement} */ (button.nextElementSibling);
  listen(button, "click", () => input.click());
  listen(input, "change", () => {
    handle([...(input.files ?? [])]);
    input.value = "";
  });
  onDrop(zone, handle);
}

/** @param {HTMLElement} zone @param {(files: File[]) => unknown} handle */
export function onDrop(zone, handle) {
  listen(zone, "dragover", (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault());
  listen(zone, "drop", (event) => {
    if (!event.dataTransfer?.files.length) return;
    event.preventDefault();
    event.stopPropagation();
    handle([...event.dataTransfer.files]);
  });
}

/** Copy a text to the clipboard. @param {PageState} page @param {string} text */
export async function copy(page, text) {
  if (navigator.clipboard) await navigator.clipboard.writeText(text);
  else {
    // There is no `navigator.clipboard` on a page that another machine serves without HTTPS.
    /** @param {ClipboardEvent} event */
    const fill = (event) => {
      event.clipboardData?.setData("text/plain", text);
      event.preventDefault();
    };
    listen(document, "copy", fill, { once: true });
    document.execCommand("copy");
  }
  page.notify("Copied.");
}
