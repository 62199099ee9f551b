// What the user does in a chat.
const PAGE = 40;
const STILL_WRITING = "Stop the reply first, or wait for it.";
let count = PAGE;
let end = null; // where the drawn messages end, if that is not the end of the chat
let underway = 0; // exchanges that have no answer yet
let isSwitching = false;
let listed = null; // what the sidebar was last told
let rewriting = null; // the open form
const loomed = new Set(); // the messages whose replies are shown as tokens

const place = () => ({ chat, count, end, loomed: [...loomed], sent: sent?.ticket });
const conversation = () => chat;
const branchAt = (token) => (busy ? notify(STILL_WRITING) : ask("branch", token));
const lastMessage = () => (end ? null : drawn.get(list.lastElementChild));

async function exchange(name, intent) {
  const mine = (asked = {});
  underway++;
  const frame = await call(name, intent);
  underway--;
  if (asked !== mine) return frame;
  showProblem(frame.error);
  if (frame.chat === undefined && busy) follow({});
  else receive(frame);
  return frame;
}

const change = (action, message, more) => exchange("change", { action, message, ...place(), ...more });

async function open(intent) {
  if (!mayLeaveRewrite()) return;
  follower = null;
  const leaving = box.value || attachments.length || filesOnTheirWay() ? null : chat;
  isSwitching = true;
  const frame = await exchange("open_chat", { count: PAGE, loomed: [...loomed], leaving, like: about?.file, ...intent });
  isSwitching = false;
  if (sent && !frame.error) refresh(); // it may have been stored
  if (chat === null && frame.error) setTimeout(() => chat === null && open({}), 2000);
  const hit = intent.message && articleOf(intent.message);
  if (!hit) return;
  hit.scrollIntoView({ block: "center" });
  hit.animate({ backgroundColor: ["var(--tint)", "transparent"] }, 2500);
}

const refresh = () => chat === null || busy || rewriting || underway || exchange("open_chat", place());

function ask(action, more = {}, ticket) {
  if (busy || isSwitching || chat === null || (action !== "resend" && !mayLeaveRewrite())) return null;
  [count, end] = [PAGE, null];
  toBottom();
  return requestReply({ action, ...place(), opening: opening.value, ...more }, ticket);
}

// An empty box asks for the reply that the last message still lacks.
async function send() {
  if (filesOnTheirWay()) return showProblem("Wait until the files are read.");
  const isSame = () => sent?.text === box.value && sent.files === attachments.length;
  if (sent && !busy && !isSame() && (await change("show")).error) return; // the part that was stored leaves the box
  if (!box.value.trim() && !attachments.length) return lastMessage()?.role === "user" && ask("regenerate");
  const ticket = ask("send", question(), isSame() ? sent.ticket : undefined);
  if (ticket) sent = { ticket, text: box.value, files: attachments.length };
  keepDraft();
}

function impersonate() {
  const ticket = ask("impersonate", { text: box.value });
  if (ticket) sent = { ticket, isSuggestion: true };
  keepDraft();
  box.focus();
}

function draw(frame) {
  find(".waiting").hidden = !frame.waiting;
  if (frame.chat === undefined) return;
  const isOther = frame.chat !== chat;
  if (isOther) {
    takeDraft(frame.chat);
    awaited = sent?.ticket ?? null;
    document.body.dataset.chat = chat;
  }
  if (frame.about) [about, count] = [frame.about, frame.count];
  if (frame.about) drawAbout();
  settleDraft(frame);
  box.readOnly = Boolean(busy && sent?.isSuggestion);
  if (frame.failure && frame.messages?.at(-1)?.error) showProblem(frame.error); // it is shown under its reply
  const [oldest, below] = [list.firstElementChild, transcript.scrollHeight - transcript.scrollTop];
  const redraw = () => {
    if (frame.messages) drawMessages(frame);
    else if (frame.growing && articleOf(frame.live)) drawText(articleOf(frame.live), frame.growing);
  };
  if (end) redraw();
  else keepingBottom(transcript, redraw);
  if (frame.messages) end = frame.end;
  if (rewriting && !rewriting.isConnected) rescueRewrite(frame);
  if (isOther) toBottom();
  else if (oldest?.previousElementSibling) transcript.scrollTop = transcript.scrollHeight - below;
  if (isOther) announce("chat", about);
  if (isOther) announce("conversation");
  // The sidebar waits for the reply's end, so that it takes nothing from the first token.
  const state = [chat, frame.title, frame.messages?.at(-1)?.id].join();
  if (frame.messages && state !== listed && (!busy || isOther || !listed?.includes(frame.title))) announce("chats", (listed = state));
}

function closeRewrite() {
  rewriting?.parentElement?.classList.remove("editing");
  rewriting?.remove();
  rewriting = null;
  box.focus();
}

// The form's message has left the screen. If that was not because the text was stored, the text goes to the composer.
function rescueRewrite({ messages }) {
  const { value, defaultValue } = find("textarea", rewriting);
  closeRewrite();
  if (value === defaultValue || messages.some((message) => message.text === value)) return;
  box.value = [box.value, value].filter(Boolean).join("\n\n");
  keepDraft();
}

function mayLeaveRewrite() {
  if (!rewriting) return true;
  const area = find("textarea", rewriting);
  if (area.value !== area.defaultValue && !confirm("Discard your changes to this message?")) return false;
  closeRewrite();
  return true;
}

// The form under a message: to edit it, or to insert one after it.
function rewrite(article, isNew = false) {
  if (busy || !mayLeaveRewrite()) return;
  const message = drawn.get(article);
  const form = stamp(".rewrite");
  const [area, speaker] = [find("textarea", form), find("select", form)];
  const resends = !isNew && message.role === "user";
  Object.assign(area, { defaultValue: isNew ? "" : message.text, ariaLabel: isNew ? "New message" : "Edit message" });
  [speaker.options[0].text, speaker.options[1].text] = [about.user, about.name];
  Object.assign(speaker, { hidden: !isNew, value: message.role === "user" ? "assistant" : "user" });
  if (!resends) find(".resend", form).remove();
  if (!resends) find(".save", form).className = "save primary";
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (busy) return;
    if (event.submitter.value === "resend") return ask("resend", { message: message.id, text: area.value }) && area.value === message.text && closeRewrite();
    const { error } = await change(isNew ? "insert" : "edit", message.id, { text: area.value, role: speaker.value });
    if (!error) closeRewrite();
  };
  form.onkeydown = (event) => {
    if (event.key === "Escape") mayLeaveRewrite();
    else if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) find(".primary", form).click();
    else return;
    event.preventDefault();
  };
  find(".cancel", form).onclick = closeRewrite;
  article.classList.toggle("editing", !isNew);
  article.append(form);
  rewriting = form;
  area.focus();
  area.setSelectionRange(area.value.length, area.value.length);
  form.scrollIntoView({ block: "nearest" });
}

async function remove(message) {
  const home = chat;
  if ((await change("delete", message)).error) return;
  box.focus();
  notify("Message deleted.", async () => {
    if (chat !== home) await open({ chat: home });
    change("restore", message);
  });
}

// The arrow that was pressed is drawn anew, and the focus goes to its successor.
async function showVersion(arrow) {
  const message = Number(arrow.value);
  if (!mayLeaveRewrite() || (await change("version", message)).error) return;
  const article = articleOf(message);
  if (article) (find(`[data-step="${arrow.dataset.step}"]:enabled`, article) ?? find("[data-step]:enabled", article))?.focus();
}

function toggleTokens(parent) {
  if (!loomed.delete(parent)) loomed.add(parent);
  change("show");
}

list.addEventListener("click", ({ target }) => {
  if (busy && target.matches("[data-step], [data-do]:not([data-do=copy])")) return notify(STILL_WRITING);
  if (target.matches("[data-step]")) return showVersion(target);
  if (!target.dataset.do) return;
  const article = target.closest("article");
  const { id, parent, text, answer, hidden, is_generated } = drawn.get(article);
  if (target.dataset.do === "copy") copy(answer || text);
  else if (target.dataset.do === "edit") rewrite(article);
  else if (target.dataset.do === "tokens") toggleTokens(parent);
  else if (target.dataset.do !== "more") ask(target.dataset.do, { message: id }) && box.focus();
  else {
    openMenu(target, [
      is_generated && ["Receipt", "receipt", () => showReceipt(id)],
      ["Trim unfinished sentence", "cut", () => change("trim", id)],
      ["Insert a message below", "plus", () => rewrite(article, true)],
      [hidden ? "Show to the model" : "Hide from the model", "eye", () => change("hide", id, { hidden: !hidden })],
      ["Delete", "trash", () => remove(id)],
    ]);
  }
});

onClick(".extras", () =>
  openMenu(find(".extras"), [
    !busy && ["Impersonate: write my message", "person", impersonate],
    !busy && lastMessage()?.role === "assistant" && ["Continue the last reply", "onward", () => ask("continue")],
    [find(".opening").hidden ? "Start reply with…" : "Let replies start freely", "edit", toggleOpening],
    ["Export as Markdown", "download", () => download("chat", { chat, suffix: ".md" })],
    ["Export as JSON", "download", () => download("chat", { chat, suffix: ".json" })],
  ]),
);

onShortcut((event) => {
  if (event.key === "Escape" && busy) return stop();
  const isEmpty = event.target === box && !box.value;
  if (event.key === "ArrowUp" && isEmpty && findAll("article.user").length) rewrite(findAll("article.user").at(-1));
  else if (event.key !== "Enter" || event.shiftKey) return false;
  else if (event.ctrlKey || event.metaKey) ask("regenerate");
  else if (event.altKey) ask("continue");
  else if (event.target === box || event.target === opening) send();
  else return false;
  return true;
});

onClick(".send", () => {
  send();
  box.focus();
});
onClick(".stop", () => {
  stop();
  box.focus();
});
onClick(".browse", () => visit("library", { kind: "character" }));

// More messages come as the reader nears either end of those that are drawn.
function loadNear(button, widen) {
  const load = () => {
    if (underway) return;
    widen();
    if (busy) follow({});
    else change("show");
  };
  const sight = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && load(), { root: transcript, rootMargin: "400px 0px" });
  sight.observe(button);
  button.addEventListener("click", load);
}

loadNear(find(".earlier"), () => (count += PAGE));
loadNear(find(".later"), () => ([count, end] = [count + PAGE, end + PAGE]));
find(".latest").addEventListener("click", () => (end ? open({ chat }).then(toBottom) : toBottom()));

// A hidden tab has no height, so it can only go to its newest message when it is shown.
let wasShown = true;
new ResizeObserver(() => {
  if (root.offsetParent && !wasShown) toBottom();
  wasShown = Boolean(root.offsetParent);
}).observe(root);

async function openAndFocus(intent) {
  await open(intent);
  if (matchMedia("(hover: hover)").matches) box.focus({ preventScroll: true });
}

hear("options", refresh);
hear("files", refresh);
window.addEventListener("focus", refresh);
window.addEventListener("beforeunload", (event) => {
  const area = rewriting && find("textarea", rewriting);
  if (area && area.value !== area.defaultValue) event.preventDefault();
});
takeErrands("chat", openAndFocus, () => open({}));
