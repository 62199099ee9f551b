async function refresh() {
  const status = (await server.model_status().catch(() => null)) ?? { state: "failed", label: "server offline" };
  if (status.state === "ready" && find(".model").dataset.state !== "ready") announce("model");
  find(".model").dataset.state = status.state;
  find(".model").title = status.detail ?? "";
  find(".name").textContent = status.name ?? "";
  find(".path").textContent = status.path ?? "";
  find(".state").textContent = status.label;
  find("progress").hidden = status.fraction == null;
  find("progress").value = status.fraction ?? 0;
  say(find(".problem"), status.error);
  setTimeout(refresh, ["downloading", "loading"].includes(status.state) ? 400 : 4000);
}

hear("busy", () => find(".model").classList.toggle("is-writing", Boolean(document.querySelector(".mode.busy"))));
refresh();
