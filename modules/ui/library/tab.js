const CARD_FORMS = { PNG: ".png", JSON: ".json", CHARX: ".charx" };
const filter = find(".search input");
const tiles = find(".tiles");
let kind = "character";

const complain = (error) => say(find(".library > .problem"), error);

// A tile fetches its summary when it comes into view.
const sight = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach(({ target }) => summarise(target)),
  { root: find(".shelf"), rootMargin: "300px" },
);

async function summarise(tile) {
  sight.unobserve(tile);
  const { title, blurb, picture, error } = await call("summary", { ...tile.dataset });
  tile.classList.toggle("broken", Boolean(error));
  find(".blurb", tile).textContent = tile.title = error ?? blurb;
  if (title) nameTile(tile, title, picture);
}

// A character or a persona goes by its own name, which may no longer be its file's.
function nameTile(tile, title, picture) {
  find(".title", tile).textContent = title;
  find(".open", tile).ariaLabel = `${tile.dataset.kind === "character" ? "Chat with" : "Edit"} ${title}`;
  find(".options", tile).ariaLabel = `Options for ${title}`;
  drawAvatar(find(".avatar", tile), title, picture);
}

async function remove(file, title) {
  const { receipt, error } = await call("remove", file);
  if (error) return complain(error);
  announce("files");
  filter.focus();
  notify(`Moved ${title} to the trash folder.`, async () => {
    const { error } = await call("restore", { ...file, receipt });
    error ? notify(error) : announce("files");
  });
}

function drawTile({ name, title, own }) {
  const [tile, file] = [stamp(".tile"), { kind, name }];
  const [open, options] = [find(".open", tile), find(".options", tile)];
  const isCharacter = kind === "character";
  const cardExports = Object.entries(CARD_FORMS).map(([form, suffix]) => [
    `Export as ${form}`,
    "download",
    () => download("card", { name, suffix }),
  ]);
  Object.assign(tile.dataset, file);
  nameTile(tile, title, null);
  open.onclick = () => (isCharacter ? visit("chat", { character: name }) : edit(file.kind, file));
  options.onclick = () =>
    openMenu(options, [
      ["Edit", "edit", () => edit(file.kind, file)],
      ...(isCharacter ? cardExports : [["Export", "download", () => download("file", file)]]),
      own && ["Delete", "trash", () => remove(file, find(".title", tile).textContent)],
    ]);
  sight.observe(tile);
  return tile;
}

function applyFilter() {
  const wanted = filter.value.trim().toLowerCase();
  for (const tile of tiles.children) tile.hidden = !find(".title", tile).textContent.toLowerCase().includes(wanted);
  const nothing = tiles.children.length ? "No name has those letters." : `You have no ${kind}s yet. Make a new one, or import yours.`;
  say(find(".library .empty"), find(".tile:not([hidden])") ? null : nothing);
}

async function refresh() {
  const wanted = kind;
  for (const button of findAll(".kinds button")) button.ariaPressed = button.dataset.kind === kind;
  find(".hint").textContent = find(`.kinds [data-kind="${kind}"]`).dataset.hint;
  const { items, error } = await call("listing", { kind });
  if (kind !== wanted) return;
  complain(error);
  if (error) return;
  const focused = document.activeElement.closest(".tile")?.dataset.name;
  sight.disconnect();
  tiles.dataset.of = kind;
  tiles.replaceChildren(...items.map(drawTile));
  applyFilter();
  [...tiles.children].find((tile) => tile.dataset.name === focused)?.firstElementChild.focus();
}

function showKind(wanted) {
  [kind, filter.value, find(".shelf").scrollTop] = [wanted, "", 0];
  return refresh();
}

async function runErrand(errand) {
  await showKind(errand.kind);
  if (errand.edit) edit(kind, errand.edit);
  else find(`.kinds [data-kind="${kind}"]`).focus();
}

for (const button of findAll(".kinds button")) button.addEventListener("click", () => showKind(button.dataset.kind));
ignoreSecondClicks(element);
filter.addEventListener("input", applyFilter);
find(".new").addEventListener("click", () => edit(kind, {}));
takeFiles(find(".import"), find(".library"), (files) => announce("import", files));
hear("files", (imported) => (findAll(".kinds button").some((button) => button.dataset.kind === imported) ? showKind(imported) : refresh()));
takeErrands("library", runErrand, refresh);
// Files that were put in the folder meanwhile show up when the tab does.
new IntersectionObserver((entries) => entries.at(-1).isIntersecting && refresh()).observe(find(".library"));
