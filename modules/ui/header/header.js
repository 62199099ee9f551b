let loads = null; // of the model that was last seen ready
let timer;
let asked = 0;

async function refresh() {
  const mine = ++asked;
  const status = (await server.status().catch(() => null)) ?? { state: "failed", label: "server offline" };
  if (mine !== asked) return; // a later answer is on its way
  const seen = loads;
  loads = status.state === "ready" ? status.loads : null;
  if (loads !== null && loads !== seen) announce("model");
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
  clearTimeout(timer);
  timer = setTimeout(refresh, ["downloading", "loading"].includes(status.state) ? 400 : 4000);
}

find(".back").addEventListener("click", async () => {
  const { error } = await call("go_back");
  error ? notify(error) : refresh();
});
for (const button of findAll(".name, .other")) button.addEventListener("click", () => visit("model"));
hear("busy", () => find(".model").classList.toggle("is-writing", Boolean(document.querySelector(".mode.busy"))));
hear("switch", refresh);
refresh();
