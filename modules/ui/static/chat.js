const PAGE = 40;
const DRAFT = "tokenloom.message";
const box = find("textarea");
const transcript = find(".transcript");
const list = find(".messages");
const drawn = new WeakMap();
let chat = null;
let count = PAGE;
let sent = null;

function act(action, more = {}) {
  if (busy || chat === null) return null;
  if (action === "send" || action === "regenerate") {
    setBusy(true);
    transcript.scrollTop = transcript.scrollHeight;
  }
  return request({ action, chat, count, ...more });
}

function send() {
  const text = box.value;
  const id = text.trim() && act("send", { text });
  if (id) sent = { id, text };
}

function keepDraft() {
  box.style.height = "auto";
  box.style.height = box.value ? `${box.scrollHeight}px` : "";
  sessionStorage.setItem(DRAFT, box.value);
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

function drawMessage(article, message) {
  if (JSON.stringify(drawn.get(article)) === JSON.stringify(message)) return;
  drawn.set(article, message);
  const part = (selector) => article.querySelector(selector);
  const body = document.createElement("template");
  body.innerHTML = message.html;
  for (const link of body.content.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  patch(part(".body"), body.content);
  article.className = `${message.role} ${message.live ? "live" : ""}`;
  part(".speaker").textContent = message.speaker;
  part(".ending").textContent = message.ending;
  part(".problem").textContent = message.error ?? "";
  part(".problem").hidden = !message.error;
  const place = message.versions.indexOf(message.id);
  part(".versions").hidden = message.versions.length < 2;
  part(".place").textContent = `${place + 1}/${message.versions.length}`;
  for (const arrow of article.querySelectorAll("[data-step]")) {
    arrow.value = message.versions[place + Number(arrow.dataset.step)] ?? "";
    arrow.disabled = !arrow.value;
  }
}

function drawMessages(frame) {
  const articles = new Map([...list.children].map((article) => [drawn.get(article).id, article]));
  const wanted = new Set(frame.messages.map((message) => message.id));
  for (const [id, article] of articles) if (!wanted.has(id)) article.remove();
  frame.messages.forEach((message, index) => {
    const article = articles.get(message.id) ?? find("template").content.firstElementChild.cloneNode(true);
    drawMessage(article, message.id === frame.live?.id ? { ...message, ...frame.live, live: true } : message);
    if (list.children[index] !== article) list.insertBefore(article, list.children[index] ?? null);
  });
  find(".earlier").hidden = !frame.more;
  find(".empty").hidden = frame.messages.length > 0;
  find(".empty").textContent = `Write a message to start a chat with ${frame.character}.`;
}

onFrame((frame) => {
  // The text leaves its box only once the server has stored it.
  if (frame.accepted && frame.request === sent?.id) {
    if (box.value.startsWith(sent.text)) box.value = box.value.slice(sent.text.length);
    sent = null;
    keepDraft();
  }
  find(".waiting").hidden = !frame.waiting;
  if (!frame.messages) return;
  if (frame.error && frame.error === frame.messages.at(-1)?.error && frame.accepted) showProblem(null);
  keepingBottom(transcript, () => drawMessages(frame));
  if (frame.chat !== chat) {
    [chat, count] = [frame.chat, PAGE];
    transcript.scrollTop = transcript.scrollHeight;
  }
});

onShortcut((event) => {
  if (event.key === "Escape" && busy) return server.stop(chat);
  if (event.key !== "Enter" || event.shiftKey) return false;
  if (event.ctrlKey || event.metaKey) act("regenerate");
  else if (event.target === box) send();
  else return false;
  return true;
});

find("form").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
  box.focus();
});
find(".stop").addEventListener("click", () => server.stop(chat));
find(".earlier").addEventListener("click", () => request({ action: "show", chat, count: (count += PAGE) }));
list.addEventListener("click", ({ target }) => {
  if (target.matches(".regenerate")) act("regenerate");
  if (target.matches("[data-step]")) act("version", { message: Number(target.value) });
});
box.addEventListener("input", keepDraft);
box.value = sessionStorage.getItem(DRAFT) ?? "";
keepDraft();

// A hidden tab has no height, so it can only go to its newest message when it is shown.
new IntersectionObserver(([{ isIntersecting }]) => {
  if (isIntersecting) transcript.scrollTop = transcript.scrollHeight;
}).observe(transcript);
