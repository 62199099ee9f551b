const opened = openDocument;

// An option that is in use must not hide in a fold.
function drawForm({ values }) {
  if (values.memory || values.note || values.lorebooks.length) find("details").open = true;
}

hear("story", () => {
  document.querySelector("#settings:not(.open) > .toggle-button")?.click();
  find("details").open = true;
  focusSoon(fields.memory);
});
refresh();
