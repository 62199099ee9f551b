() => {
  // A sidebar opens only where it leaves room for the text.
  const names = { chats: document.body.dataset.kind ? "Documents" : "Chats", settings: "Settings" };
  for (const [id, name] of Object.entries(names)) {
    document.querySelector(`#${id} > .toggle-button`)?.setAttribute("aria-label", name);
  }
  return [1200, 900].map((width) => ({ __type__: "update", open: window.innerWidth >= width }));
}
