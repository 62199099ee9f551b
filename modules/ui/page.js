// The browser's entry point. It makes the page's one state object, and hands it to each widget that it starts.
import { labelSidebar, sidebarUpdate } from "./gradio_adapter/layout.js";
import { stopLeftoverTimer } from "./gradio_adapter/leftover_timer.js";
import { serverFunctions } from "./gradio_adapter/server_functions.js";
import { find } from "./shared/dom.js";
import { PageState } from "./shared/page_state.js";
import { Widget } from "./shared/widget.js";

const page = new PageState(find("meta[name=tokenloom-folder]", document).content);

/**
 * Show a widget's markup and run its module's `start`. Both happen in one task, so no control is ever without handlers.
 * @param {HTMLElement} element
 * @param {Parameters<typeof serverFunctions>[0]} functions
 * @param {{module: string, markup: string, id: string, value: unknown}} spec
 */
export async function startWidget(element, functions, { module, markup, id, value }) {
  const { start } = await import(`./${module}.js`);
  element.innerHTML = markup;
  start(new Widget(page, id, element, serverFunctions(functions)), value);
}

/** Name the two sidebars, and return their updates: each opens only where it leaves room for the text. */
export function arrangeSidebars() {
  labelSidebar("chats", page.kind === "chat" ? "Chats" : "Documents");
  labelSidebar("settings", "Settings");
  return [1200, 900].map((width) => sidebarUpdate(innerWidth >= width));
}

setTimeout(stopLeftoverTimer, 1000);
