// Draws a chat's messages.
const transcript = find(".transcript");
const list = find(".messages");
const drawn = new WeakMap(); // the message of each article
let about = null; // the open chat's character

const articleOf = (id) => [...list.children].find((article) => drawn.get(article).id === id);
const toBottom = () => (transcript.scrollTop = transcript.scrollHeight);

function fileChip(name) {
  const chip = make("li", { title: name });
  chip.dataset.icon = "file";
  chip.append(make("span", { textContent: name }));
  return chip;
}

// The thinking is open while it is all there is.
function drawText(article, { html, thinking, tokens }) {
  const details = find(".thinking", article);
  const isAlone = Boolean(thinking && !html);
  if (details.classList.contains("alone") !== isAlone) details.open = details.classList.toggle("alone", isAlone);
  details.hidden = !thinking;
  drawHtml(find(".rich", details), thinking);
  drawHtml(find(".body", article), html);
  find(".tokens", article).hidden = !article.classList.toggle("loomed", typeof tokens === "string");
  drawHtml(find(".tokens", article), tokens ?? "");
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
  drawVersions(part(".versions"), message.versions, message.id);
  Object.assign(part('[data-do="tokens"]'), { hidden: !message.is_generated, ariaPressed: typeof message.tokens === "string" });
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

transcript.addEventListener("scroll", () => {
  find(".latest").hidden = find(".later").hidden && transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 300;
});
