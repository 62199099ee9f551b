// Shared by the chat and the documents, and put before their own scripts. Each of those defines `draw(frame)`, and
// `place()`, which says what it is looking at.
const root = find(".mode");
const problem = find(".mode > .problem");
const NOT_RECEIVED = "That did not reach the server. Your text is still here: try again.";
let busy = false;
let requesting = null;
let lost = null; // the request for a reply that got no answer
let asked = null; // the newest request: answers to older ones are stale
let awaited = null; // the request whose reply may yet fail
let follower = null;

function setBusy(value) {
  if (busy === value) return;
  busy = root.classList.toggle("busy", value);
  announce("busy");
}

function showProblem(message) {
  say(problem, message);
}

// Returns the request's ticket. Sent again with the same one, it begins no second reply.
function requestReply(intent, ticket) {
  const json = JSON.stringify(intent);
  ticket ??= lost?.json === json ? lost.ticket : newTicket();
  setBusy(true);
  showProblem(null);
  follower = null;
  const mine = (asked = {});
  awaited = ticket;
  requesting = (async () => {
    const frame = (await optionsSaved()) ? await call("generate", { ...intent, ticket, settings: settings() }) : { error: NO_ANSWER };
    if (frame.error === NO_ANSWER) lost = { json, ticket };
    if (asked === mine) receive(frame);
  })();
  return ticket;
}

async function stop() {
  const target = place();
  await requesting; // or else it could overtake the request
  call("stop", target);
}

function receive(frame) {
  setBusy(Boolean(frame.busy));
  if (frame.error) showProblem(frame.error);
  if (frame.error === NO_ANSWER) return follow({}); // to learn whether it happened
  lost = null;
  unanswered.clear(); // what the user does next is an answer to this frame
  if (awaited && frame.ticket === awaited && !frame.busy) {
    showProblem(frame.failure);
    awaited = null;
  }
  if ("is_deleted" in frame) drawDeleted(frame.is_deleted);
  draw(frame);
  follower = null;
  if (frame.busy) follow(frame);
}

async function follow({ version, live }) {
  const mine = (follower = {});
  while (follower === mine && conversation()) {
    const frame = await call("follow", { ...place(), version, live });
    if (follower !== mine) return;
    if (frame.error !== NO_ANSWER) {
      if (problem.textContent === NO_ANSWER) showProblem(lost && frame.ticket !== lost.ticket && !frame.stored ? NOT_RECEIVED : null);
      return receive(frame);
    }
    showProblem(NO_ANSWER);
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

function drawDeleted(isDeleted) {
  const note = find(".mode > .deleted");
  if (note.hidden === isDeleted) announce("chats");
  note.hidden = !isDeleted;
}

// One button takes the other's place, so the second half of a double click must not count.
function onClick(selector, handle) {
  find(selector).addEventListener("click", (event) => event.detail > 1 || handle());
}

// A shortcut belongs to the editor that has the focus. Esc stops a reply from any of them.
function onShortcut(handle) {
  document.addEventListener("keydown", (event) => {
    const isEditor = event.target.isContentEditable || event.target.matches("textarea, input:not([type=checkbox], [type=range])");
    const isOthers = isEditor && event.key !== "Escape" && (!root.contains(event.target) || event.target.closest("form"));
    const elsewhere = isOthers || event.target.closest("dialog, [popover], .sidebar [role]");
    if (root.offsetParent && !event.isComposing && !event.defaultPrevented && !elsewhere && handle(event)) event.preventDefault();
  });
}

const isNearBottom = (scroller, slack = 0) => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48 + slack;

// Follow new text only while the reader is at the bottom.
function keepingBottom(scroller, change) {
  const atBottom = isNearBottom(scroller);
  change();
  if (atBottom) scroller.scrollTop = scroller.scrollHeight;
}

// Change only what differs, so that streaming leaves a selection where it is.
function patch(old, fresh) {
  const wanted = [...fresh.childNodes];
  [...old.childNodes].slice(wanted.length).forEach((node) => node.remove());
  wanted.forEach((node, index) => {
    const current = old.childNodes[index];
    if (!current) old.append(node);
    else if (current.isEqualNode(node)) return;
    else if (current instanceof Text && node instanceof Text && node.data.startsWith(current.data)) {
      current.appendData(node.data.slice(current.length));
    } else if (current.cloneNode().isEqualNode(node.cloneNode())) patch(current, node);
    else current.replaceWith(node);
  });
}

function drawHtml(place, html) {
  const { content } = make("template", { innerHTML: html });
  for (const link of findAll("a", content)) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  patch(place, content);
}

// The clipboard object is missing on a page that another machine serves without HTTPS.
async function copy(text) {
  if (navigator.clipboard) await navigator.clipboard.writeText(text);
  else {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill, { once: true });
    document.execCommand("copy");
  }
  notify("Copied.");
}

// The arrows of a `.versions` control lead to the neighbours of a message.
function drawVersions(control, versions, message) {
  const index = versions.indexOf(message);
  control.hidden = versions.length < 2;
  find(".place", control).textContent = `${index + 1}/${versions.length}`;
  for (const arrow of findAll("[data-step]", control)) {
    arrow.value = versions[index + Number(arrow.dataset.step)] ?? "";
    arrow.disabled = !arrow.value;
  }
}

// A mistake is no longer shown once something that may have caused it has changed.
const clearMistake = () => /^Not saved|^The server/.test(problem.textContent) || showProblem(null);
for (const change of ["settings", "options", "model"]) hear(change, clearMistake);
root.addEventListener("input", clearMistake);
root.addEventListener("click", ({ target }) => target.matches(".copy-code") && copy(find("pre", target.closest("figure")).textContent));
