// Draws a chat's messages.
const transcript = find(".transcript");
const list = find(".messages");
const drawn = new WeakMap(); // the message of each article
let about = null; // the open chat's character

const articleOf = (id) => [...list.children].find((article) => drawn.get(article).id === id);
const toBottom = () => (transcript.scrollTop = transcript.scrollHeight);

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

function fileChip(name) {
  const chip = make("li", { title: name });
  chip.dataset.icon = "file";
  chip.append(make("span", { textContent: name }));
  return chip;
}

// The thinking is open while it is all there is.
function drawText(article, { html, thinking }) {
  const details = find(".thinking", article);
  const isAlone = Boolean(thinking && !html);
  if (details.classList.contains("alone") !== isAlone) details.open = details.classList.toggle("alone", isAlone);
  details.hidden = !thinking;
  drawHtml(find(".rich", details), thinking);
  drawHtml(find(".body", article), html);
}

function drawMessage(article, message) {
  if (JSON.stringify(drawn.get(article)) === JSON.stringify(message)) return;
  drawn.set(article, message);
  const part = (selector) => find(selector, article);
  drawText(article, message);
  article.classList.add(message.role);
  article.classList.toggle("live", Boolean(message.live));
  article.classList.toggle("muted", message.hidden);
  drawAvatar(part(".avatar"), message.speaker, message.picture);
  part(".speaker").textContent = message.speaker;
  part("header").title = [new Date(message.created * 1000).toLocaleString(), message.model].filter(Boolean).join(" · ");
  part(".files").replaceChildren(...message.attachments.map(fileChip));
  part(".ending").textContent = message.ending;
  say(part(".problem"), message.error);
  const index = message.versions.indexOf(message.id);
  part(".versions").hidden = message.versions.length < 2;
  part(".place").textContent = `${index + 1}/${message.versions.length}`;
  for (const arrow of findAll("[data-step]", article)) {
    arrow.value = message.versions[index + Number(arrow.dataset.step)] ?? "";
    arrow.disabled = !arrow.value;
  }
}

function drawMessages(frame) {
  const articles = new Map([...list.children].map((article) => [drawn.get(article).id, article]));
  const wanted = new Set(frame.messages.map((message) => message.id));
  for (const [id, article] of articles) if (!wanted.has(id)) article.remove();
  frame.messages.forEach((message, index) => {
    const article = articles.get(message.id) ?? stamp(".article");
    const picture = [about.name, about.file].includes(message.speaker) ? about.picture : null;
    drawMessage(article, { ...message, picture, ...(message.id === frame.live && { ...frame.growing, live: true }) });
    if (list.children[index] !== article) list.insertBefore(article, list.children[index] ?? null);
  });
  find(".earlier").hidden = !frame.more;
  find(".later").hidden = !list.classList.toggle("partial", Boolean(frame.end));
  find(".empty").hidden = frame.messages.length > 0;
}

function drawAbout() {
  drawAvatar(find(".empty .avatar"), about.name, about.picture);
  find(".empty h2").textContent = about.name;
  say(find(".warning"), about.warnings.join("\n"));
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

transcript.addEventListener("scroll", () => {
  find(".latest").hidden = find(".later").hidden && transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 300;
});
