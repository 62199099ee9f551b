// Controls Gradio's tabs and sidebars. It has no API for that in the browser, so this presses their buttons.
const OVERLAY_WIDTH = 768; // up to this window width, an open sidebar covers the page

/** @param {string} selector */
function clickAll(selector) {
  for (const button of document.querySelectorAll(selector)) if (button instanceof HTMLElement) button.click();
}

/** Show a tab, and close any sidebar that would cover it. @param {string} id */
export function selectTab(id) {
  clickAll(`#modes [role=tab][data-tab-id="${id}"]`);
  if (innerWidth <= OVERLAY_WIDTH) clickAll(".sidebar.open > .toggle-button");
}

/** @param {string} id */
export const openSidebar = (id) => clickAll(`#${id}:not(.open) > .toggle-button`);

/** @param {string} id @param {string} label */
export function labelSidebar(id, label) {
  document.querySelector(`#${id} > .toggle-button`)?.setAttribute("aria-label", label);
}

/** Whether an element is in a sidebar's control that handles keys itself, such as a list. @param {Element} element */
export const isInSidebarControl = (element) => Boolean(element.closest(".sidebar [role]"));

/** What an event's script returns to open or close a sidebar. @param {boolean} open */
export const sidebarUpdate = (open) => ({ __type__: "update", open });
