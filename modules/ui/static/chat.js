const PAGE = 40;
const DRAFT = "tokenloom.message";
const SENT = "tokenloom.sent";
const box = find("textarea");
const transcript = find(".transcript");
const list = find(".messages");
const drawn = new WeakMap();
let chat = null;
let count = PAGE;
let sent = JSON.parse(sessionStorage.getItem(SENT));
let stored = null; // the last frame that had messages

const place = () => ({ chat, count });

function ask(action, more = {}) {
  if (busy || chat === null) return null;
  transcript.scrollTop = transcript.scrollHeight;
  return requestReply({ action, ...place(), ...more });
}

function setSent(value) {
  sent = value;
  sessionStorage.setItem(SENT, JSON.stringify(value));
}

function send() {
  const text = box.value;
  const ticket = text.trim() && ask("send", { text });
  if (ticket) setSent({ ticket, text });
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
  const index = message.versions.indexOf(message.id);
  part(".versions").hidden = message.versions.length < 2;
  part(".place").textContent = `${index + 1}/${message.versions.length}`;
  for (const arrow of article.querySelectorAll("[data-step]")) {
    arrow.value = message.versions[index + Number(arrow.dataset.step)] ?? "";
    arrow.disabled = !arrow.value;
  }
}

function drawMessages(frame) {
  const articles = new Map([...list.children].map((article) => [drawn.get(article).id, article]));
  const wanted = new Set(frame.messages.map((message) => message.id));
  for (const [id, article] of articles) if (!wanted.has(id)) article.remove();
  frame.messages.forEach((message, index) => {
    const article = articles.get(message.id) ?? find("template").content.firstElementChild.cloneNode(true);
    drawMessage(article, message.id === frame.live ? { ...message, html: frame.html, live: true } : message);
    if (list.children[index] !== article) list.insertBefore(article, list.children[index] ?? null);
  });
  find(".earlier").hidden = !frame.more;
  find(".empty").hidden = frame.messages.length > 0;
  find(".empty").textContent = `Write a message to start a chat with ${frame.character}.`;
}

function draw(frame) {
  // The text leaves its box only once the server has stored it.
  if (sent && frame.accepted && frame.ticket === sent.ticket) {
    if (box.value.startsWith(sent.text)) box.value = box.value.slice(sent.text.length);
    setSent(null);
    keepDraft();
    // A chat is listed under its first message.
    if (frame.messages?.filter((message) => message.role === "user").length === 1) {
      request({ action: "show", chat: frame.chat, count });
    }
  }
  find(".waiting").hidden = !frame.waiting;
  if (frame.chat === undefined) return;
  const [oldest, below] = [list.firstElementChild, transcript.scrollHeight - transcript.scrollTop];
  if (frame.messages) stored = frame;
  if (frame.failure && frame.accepted) showProblem(frame.error); // it is shown under its reply
  keepingBottom(transcript, () => drawMessages({ ...stored, live: frame.live, html: frame.html }));
  if (frame.chat !== chat) {
    [chat, count] = [frame.chat, PAGE];
    showProblem(frame.error);
    transcript.scrollTop = transcript.scrollHeight;
  } else if (oldest?.previousElementSibling) transcript.scrollTop = transcript.scrollHeight - below;
}

onShortcut((event) => {
  if (event.key === "Escape" && busy) return server.stop(chat);
  if (event.key !== "Enter" || event.shiftKey) return false;
  if (event.ctrlKey || event.metaKey) ask("regenerate");
  else if (event.target === box) send();
  else return false;
  return true;
});

onClick(".send", () => {
  send();
  box.focus();
});
onClick(".stop", () => server.stop(chat));
find(".earlier").addEventListener("click", () => request({ action: "show", chat, count: (count += PAGE) }));
list.addEventListener("click", ({ target }) => {
  if (target.matches(".regenerate")) ask("regenerate");
  if (target.matches("[data-step]")) request({ action: "version", ...place(), message: Number(target.value) });
});
box.addEventListener("input", keepDraft);
box.value = sessionStorage.getItem(DRAFT) ?? "";
keepDraft();
awaited = sent?.ticket ?? null;
listen();

// A hidden tab has no height, so it can only go to its newest message when it is shown.
new IntersectionObserver(([{ isIntersecting }]) => {
  if (isIntersecting) transcript.scrollTop = transcript.scrollHeight;
}).observe(transcript);
