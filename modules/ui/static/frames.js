// Shared by the chat and the documents, and put before their own scripts. Each of those defines `draw(frame)`, and
// `place()`, which says what it is looking at.
const root = find(".mode");
const settings = () => window.tokenloomSettings ?? {};
let busy = false;
let asked = null; // the newest request: answers to older ones are stale
let awaited = null; // the request whose reply may yet fail
let follower = null;

function setBusy(value) {
  if (busy === value) return;
  busy = root.classList.toggle("busy", value);
  announce("busy");
}

function showProblem(message) {
  say(find(".mode > .problem"), message);
}

function requestReply(intent) {
  setBusy(true);
  showProblem(null);
  follower = null;
  const ticket = (asked = awaited = Math.random());
  call("generate", { ...intent, ticket, settings: settings() }).then((frame) => asked === ticket && receive(frame));
  return ticket;
}

function receive(frame) {
  setBusy(Boolean(frame.busy));
  if (frame.error) showProblem(frame.error);
  if (awaited && frame.ticket === awaited && !frame.busy) {
    showProblem(frame.failure);
    awaited = null;
  }
  draw(frame);
  follower = null;
  if (frame.busy) follow(frame);
}

async function follow({ version, live }) {
  const mine = (follower = {});
  for (let tries = 0; follower === mine; tries++) {
    const frame = await server.follow({ ...place(), version, live }).catch(() => null);
    if (follower !== mine) return;
    if (!frame || tries) showProblem(frame ? null : NO_ANSWER);
    if (frame) return receive(frame);
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

// One button takes the other's place, so the second half of a double click must not count.
function onClick(selector, handle) {
  find(selector).addEventListener("click", (event) => event.detail > 1 || handle());
}

function onShortcut(handle) {
  document.addEventListener("keydown", (event) => {
    const elsewhere = event.target.closest("dialog, [popover], .sidebar [role]");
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

root.addEventListener("click", ({ target }) => target.matches(".copy-code") && copy(find("pre", target.closest("figure")).textContent));
