/** @import { MenuItem } from "../shared/types.d.ts" */
/** @import { Widget } from "../shared/widget.js" */
/** @import { SavedPromptsServer } from "./types.d.ts" */

/**
 * Open a menu of the saved prompts, and pass the chosen one's text to `use`.
 * @param {Widget<SavedPromptsServer>} widget @param {HTMLElement} anchor @param {(text: string) => void} use
 */
export async function pickSavedPrompt({ page, server }, anchor, use) {
  /** @param {string} name */
  async function choose(name) {
    const { text, error } = await server.prompt_text({ name });
    error ? page.notify(error) : use(text);
  }

  const { names, error } = await server.prompt_names();
  if (error) return page.notify(error);
  /** @type {MenuItem[]} */
  const items = names.map((name) => [name, "file", () => choose(name)]);
  page.openMenu(anchor, [...items, ["Manage prompts", "edit", () => page.openTab("library", { kind: "prompt" })]]);
}
