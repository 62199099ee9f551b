// Put before every widget's own scripts. Widgets know each other only by what they announce.
const find = (selector, within = element) => within.querySelector(selector);
const findAll = (selector, within = element) => [...within.querySelectorAll(selector)];
const stamp = (selector) => find(`template${selector}`).content.firstElementChild.cloneNode(true);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const announce = (name, detail) => document.dispatchEvent(new CustomEvent(`tokenloom:${name}`, { detail }));
const hear = (name, handle, options) => document.addEventListener(`tokenloom:${name}`, (event) => handle(event.detail), options);
const notify = (text, undo) => announce("notice", { text, undo });
const openChat = () => Number(document.body.dataset.chat) || null;
const openDocument = () => Number(document.body.dataset.document) || null; // while its tab is shown
const openKind = () => document.body.dataset.kind ?? "chat";
const openConversation = () => (openKind() === "chat" ? openChat() : openDocument());
const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
const NO_ANSWER = "The server does not answer. Your text is still here: try again when it is back.";

const FOLDER = document.querySelector("meta[name=tokenloom-folder]").content; // the server's data folder
const newTicket = () => crypto.getRandomValues(new Uint32Array(3)).join("-");
const unanswered = new Map(); // by server function: the last call that has had no answer

// Always an object. A failure is in its `error`. A call that is repeated before it is answered has the same ticket, so it happens once.
async function call(name, intent = {}) {
  const json = JSON.stringify(intent);
  if (unanswered.get(name)?.json !== json) unanswered.set(name, { json, ticket: newTicket() });
  const attempt = unanswered.get(name);
  const answer = await server[name]({ ticket: attempt.ticket, folder: FOLDER, ...intent }).catch(() => null);
  if (answer && unanswered.get(name) === attempt) unanswered.delete(name);
  return answer ?? { error: NO_ANSWER };
}

// The settings as the sidebar shows them, by name.
const settings = () => window.tokenloomSettings ?? {};

function changeSettings(values) {
  window.tokenloomSettings = { ...settings(), ...values };
  announce("settings", Object.keys(values));
}

// Wait for the widgets that hear this to finish what they have under way.
function waitFor(name) {
  const waits = [];
  announce(name, waits);
  return Promise.all(waits);
}

// Whether every option is stored and every preset applied. No action may begin before that.
const optionsSaved = async () => !(await waitFor("saving-options")).includes(false);

// Returns a function that runs steps one after another. A step that throws is reported, and the later ones still run.
function inOrder() {
  let last = Promise.resolve();
  return (step) => (last = last.then(step).catch(reportError));
}

// Runs one `action` at a time. Calls that come meanwhile make it run once more, after a pause of `pause()` ms.
function oneAtATime(action, pause = () => 0) {
  let [isRunning, isWanted] = [false, false];
  return async () => {
    isWanted = true;
    if (isRunning) return;
    for (isRunning = true; isWanted; await new Promise((resolve) => setTimeout(resolve, pause()))) {
      isWanted = false;
      await action().catch(reportError);
    }
    isRunning = false;
  };
}

// Whether the browser's store, which is small, had room.
function keepLocally(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

function keptLocally(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

async function transfer(path, query, options) {
  const response = await fetch(`/page/${path}?${new URLSearchParams(query)}`, options).catch(() => null);
  if (response?.ok) return { response };
  return { error: (await response?.json().catch(() => null))?.error?.message ?? NO_ANSWER };
}

async function upload(path, file, query = {}) {
  const { response, error } = await transfer(path, { name: file.name, ...query }, { method: "POST", body: file });
  return response ? response.json() : { error };
}

async function download(path, query) {
  const { response, error } = await transfer(path, query);
  if (error) return notify(error);
  const name = decodeURIComponent(response.headers.get("Content-Disposition").split("''")[1]);
  const href = URL.createObjectURL(await response.blob());
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function say(place, text) {
  place.textContent = text ?? "";
  place.hidden = !text;
}

function debounced(action, delay) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, delay);
  };
}

// The second click of a double click would repeat an action, or press whichever button has moved under the pointer.
function ignoreSecondClicks(zone) {
  const ignore = (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  zone.addEventListener("click", ignore, { capture: true });
}

// The button opens the file input that follows it. Files may also be dropped on the zone.
function takeFiles(button, zone, handle) {
  const input = button.nextElementSibling;
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    handle([...input.files]);
    input.value = "";
  });
  takeDrops(zone, handle);
}

function takeDrops(zone, handle) {
  zone.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  zone.addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    event.stopPropagation();
    handle([...event.dataTransfer.files]);
  });
}

// Each item is [label, icon, action], or false to leave it out.
function openMenu(anchor, items) {
  announce("menu", { anchor, items: items.filter(Boolean) });
}

function showBeside(popover, anchor) {
  popover.showPopover();
  const box = anchor.getBoundingClientRect();
  const fitsBelow = box.bottom + popover.offsetHeight + 8 < innerHeight;
  popover.style.top = `${Math.max(fitsBelow ? box.bottom + 4 : box.top - popover.offsetHeight - 4, 8)}px`;
  popover.style.left = `${Math.max(Math.min(box.left, innerWidth - popover.offsetWidth - 8), 8)}px`;
}

function walkMenu(event, items, close) {
  const here = items.indexOf(document.activeElement);
  const next = { ArrowDown: here + 1, ArrowUp: here - 1, Home: 0, End: -1 }[event.key];
  if (next !== undefined) items.at(next % items.length).focus();
  else if (event.key === "Escape" || event.key === "Tab") close();
  else return;
  event.preventDefault();
  event.stopPropagation();
}

// For a field in a sidebar, which has to appear first.
async function focusSoon(field) {
  for (let frames = 0; frames < 30 && document.activeElement !== field; frames++) {
    await new Promise(requestAnimationFrame);
    field.focus();
  }
}

async function pickPrompt(anchor, take) {
  const { names = [], error } = await call("prompt_names");
  if (error) return notify(error);
  const choose = async (name) => {
    const { text, error } = await call("prompt_text", { name });
    error ? notify(error) : take(text);
  };
  openMenu(anchor, [
    ...names.map((name) => [name, "file", () => choose(name)]),
    ["Manage prompts", "edit", () => visit("library", { kind: "prompt" })],
  ]);
}

// As if it were typed, so that the browser's own undo takes it back.
function typeInto(area, text) {
  area.focus();
  document.execCommand("insertText", false, text);
}

function drawAvatar(place, name, picture) {
  const hue = [...name].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 360, 7);
  place.style.setProperty("--hue", hue);
  place.dataset.initial = [...name.trim()][0]?.toUpperCase() ?? "";
  if (find("img", place)?.getAttribute("src") === picture) return;
  place.replaceChildren(...(picture ? [make("img", { src: picture, alt: "", onerror: () => place.replaceChildren() })] : []));
}

// Show a tab, and give its widget an errand. Gradio loads a tab's widget only when the tab is first shown.
function visit(tab, errand) {
  document.querySelector(`#modes [role=tab][data-tab-id="${tab}"]`)?.click();
  if (innerWidth <= 768) document.querySelectorAll(".sidebar.open > .toggle-button").forEach((toggle) => toggle.click());
  const parcel = { errand, isTaken: false };
  announce(`${tab}-errand`, parcel);
  if (!parcel.isTaken) hear(`${tab}-loaded`, (waiting) => waiting.push(errand), { once: true });
}

// `first` is what the widget does when it loads with no errand waiting.
function takeErrands(tab, handle, first) {
  hear(`${tab}-errand`, (parcel) => {
    parcel.isTaken = true;
    handle(parcel.errand);
  });
  const waiting = [];
  announce(`${tab}-loaded`, waiting);
  if (waiting.length) handle(waiting.at(-1));
  else first();
}
