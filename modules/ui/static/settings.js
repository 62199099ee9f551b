(names, values) => {
  // The widgets send these with their requests. An event that gathered them each time would cost the first token 60 ms.
  window.tokenloomSettings ??= {};
  names.forEach((name, index) => (window.tokenloomSettings[name] = values[index] ?? null));
  const constraints = ["json_schema", "regex", "grammar_string", "choices", "forced_prefix"];
  document.body.dataset.constrained = constraints.some((name) => window.tokenloomSettings[name]);
  document.dispatchEvent(new CustomEvent("tokenloom:settings", { detail: names }));
}
