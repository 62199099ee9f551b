(names, values) => {
  // The widgets send these with their requests. An event that gathered them each time would cost the first token 60 ms.
  window.tokenloomSettings ??= {};
  names.forEach((name, index) => (window.tokenloomSettings[name] = values[index] ?? null));
}
