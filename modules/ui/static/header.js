const find = (selector) => element.querySelector(selector);

async function refresh() {
  const status = await server.model_status().catch(() => null);
  if (status) {
    find(".model").dataset.state = status.state;
    find(".model").title = status.detail;
    find(".name").textContent = status.name;
    find(".state").textContent = status.label;
    find("progress").hidden = status.fraction == null;
    find("progress").value = status.fraction ?? 0;
    find(".problem").hidden = !status.error;
    find(".problem").textContent = status.error ?? "";
  }
  if (!["ready", "failed"].includes(status?.state)) setTimeout(refresh, 400);
}

refresh();
