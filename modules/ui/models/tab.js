// The Model tab: connects its parts and its buttons to the server's models.
/** @import { Widget } from "../shared/widget.js" */
/** @import { ModelsServer } from "./types.d.ts" */
import { ignoreSecondClicks, listen, onVisible } from "../shared/dom.js";
import { drawCurrentModel } from "./current.js";
import { drawDownloads } from "./downloads.js";
import { listsDrawer } from "./listing.js";
import { optionsDialog } from "./options.js";
import { ModelsState } from "./state.js";

/** @param {Widget<ModelsServer>} widget @param {string} optionFields */
export function start(widget, optionFields) {
  const { find, onClick } = widget;
  const models = new ModelsState(widget, { drawStatus: (status) => drawCurrentModel(widget, status), drawListing });
  const editOptions = optionsDialog(widget, models, optionFields);
  const drawLists = listsDrawer(widget, models, editOptions);

  function drawListing() {
    drawLists();
    drawDownloads(widget, models);
  }

  onClick(".back", () => models.switchModel("go_back"));
  onClick(".unload", () => models.switchModel("unload"));
  onClick(".cancel-load", () => models.send("cancel_load"));
  onClick(".own-options", () => models.status && editOptions(models.status.model));
  onClick(".suggestion button", () => models.send("start_download", { name: models.status?.draft ?? "" }));
  listen(find(".fetch"), "submit", async (event) => {
    event.preventDefault();
    const source = find(".fetch input");
    const name = source.value;
    if (!name && models.status?.downloads.length) return; // a second Enter, after the first has emptied the box
    if ((await models.send("start_download", { name })) && source.value === name) source.value = "";
  });
  listen(find(".fetch"), "input", () => models.showRefusal(null));
  ignoreSecondClicks(find(".shelf"));
  listen(window, "focus", () => models.refresh());
  onVisible(find(".models"), () => models.refresh());
}
