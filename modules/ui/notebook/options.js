// The open document's options, in the settings sidebar.
/** @import { OptionsServer } from "../shared/types.d.ts" */
/** @import { Widget } from "../shared/widget.js" */
/** @import { StoryOptions } from "./types.d.ts" */
import { openSidebar } from "../gradio_adapter/layout.js";
import { focusSoon } from "../shared/dom.js";
import { optionsForm } from "../shared/options_form.js";

/** @param {Widget<OptionsServer<StoryOptions>>} widget */
export function start(widget) {
  const { page, find } = widget;

  /** @param {StoryOptions} options */
  function unfoldIfUsed({ values }) {
    if (values.memory || values.note || values.lorebooks.length) find("details").open = true;
  }

  optionsForm(widget, () => page.document, unfoldIfUsed);
  page.on("story", () => {
    openSidebar("settings");
    find("details").open = true;
    focusSoon(find("[name=memory]"));
  });
}
