// The header, which polls for the model's state.
/** @import { Widget } from "../shared/widget.js" */
/** @import { HeaderServer, ModelStatus } from "./types.d.ts" */
import { say } from "../shared/dom.js";
import { Latest } from "../shared/scheduling.js";

/** @type {ModelStatus} */
const OFFLINE = { state: "failed", label: "server offline" };

/** @param {Widget<HeaderServer>} widget */
export function start({ page, server, find, onClick }) {
  const polls = new Latest();
  /** The server's count of loads at the last poll, if the model was ready then. @type {number | undefined} */
  let loads;
  let timer = 0;

  /** @param {ModelStatus} status */
  function draw(status) {
    find(".model").dataset.state = status.state;
    find(".model").title = status.detail ?? "";
    say(find(".name"), status.name);
    find(".path").textContent = status.path ?? "";
    find(".state").textContent = status.label;
    find("progress").hidden = status.fraction == null;
    find("progress").value = status.fraction ?? 0;
    find(".trouble").hidden = !status.failure && status.state !== "absent";
    say(find(".problem"), status.failure);
    say(find(".back"), status.previous && `Go back to ${status.previous}`);
  }

  async function refresh() {
    const isLatest = polls.begin();
    const answer = await server.status();
    if (!isLatest()) return;
    const status = answer.error ? OFFLINE : answer;
    const seen = loads;
    loads = status.state === "ready" ? status.loads : undefined;
    if (loads !== undefined && loads !== seen) page.emit("model");
    draw(status);
    clearTimeout(timer);
    timer = setTimeout(refresh, ["downloading", "loading"].includes(status.state) ? 400 : 4000);
  }

  onClick(".back", async () => {
    const { error } = await server.go_back();
    error ? page.notify(error) : refresh();
  });
  for (const button of [".name", ".other"]) onClick(button, () => page.openTab("model"));
  const drawBusy = () => find(".model").classList.toggle("is-writing", page.isBusy);
  page.on("busy", drawBusy);
  page.on("switch", refresh);
  drawBusy();
  refresh();
}
