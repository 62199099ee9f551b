/** @import { Branch } from "../loom/types.d.ts" */
/** @import { ChatCommand } from "../shared/types.d.ts" */
/** @import { Widget } from "../shared/widget.js" */
/** @import { ChatFrame, ChatServer } from "./types.d.ts" */
import { ReplyFollower } from "../shared/following.js";
import { Mode } from "../shared/mode.js";
import { RETRY_MS, sleep } from "../shared/scheduling.js";
import { NO_ANSWER } from "../shared/widget.js";
import { Composer } from "./composer.js";
import { MessageEditor } from "./message_editor.js";
import { Transcript } from "./transcript.js";

export const STILL_WRITING = "Stop the reply first, or wait for it.";
const PAGE = 40; // messages

/** The open chat. It sends the user's intents, and draws the frames that answer them. */
export class Chat {
  /** @type {number | null} */
  id = null;
  #count = PAGE;
  /** Where the drawn messages end, if that is not the end of the chat. @type {number | null} */
  #end = null;
  /** The messages whose replies are shown as tokens. @type {Set<number | null>} */
  #tokenViews = new Set();
  #pendingRequests = 0;
  #isSwitching = false;
  /** The state of this chat when the list of chats was last refreshed. */
  #listedState = "";
  #widget;

  /** @param {Widget<ChatServer>} widget */
  constructor(widget) {
    this.#widget = widget;
    this.mode = new Mode(widget);
    this.transcript = new Transcript(widget);
    this.composer = new Composer(widget);
    /** @type {MessageEditor} */
    this.editor = new MessageEditor(widget, this);
    /** @type {ReplyFollower<ChatFrame>} */
    this.follower = new ReplyFollower(widget, this.mode, this);
  }

  /** The chat's last message, if it is drawn. */
  get lastMessage() {
    return this.#end ? undefined : this.transcript.lastMessage;
  }

  place() {
    const sent = this.composer.sent?.request_id;
    return { chat: this.id, count: this.#count, end: this.#end, loomed: [...this.#tokenViews], sent };
  }

  /** Open the given chat, or a new one, or else the last. @param {ChatCommand} command */
  async open(command) {
    const { composer, transcript } = this;
    if (!this.editor.tryClose()) return;
    this.follower.stopPolling();
    const leaving = composer.isEmpty && !composer.uploading ? this.id : null;
    const view = { count: PAGE, loomed: [...this.#tokenViews], leaving, like: transcript.character?.file };
    this.#isSwitching = true;
    const { error } = await this.#exchange(() => this.#widget.server.open_chat({ ...view, ...command }));
    this.#isSwitching = false;
    if (composer.sent && !error) this.refresh(); // the sent draft may have been stored meanwhile
    if (this.id === null && error) setTimeout(() => this.id === null && this.open({}), 2000);
    if (command.message) transcript.highlight(command.message);
  }

  refresh() {
    if (this.id === null || this.mode.isBusy || this.editor.isOpen || this.#pendingRequests) return;
    this.#exchange(() => this.#widget.server.open_chat(this.place()));
  }

  /** Send a change that needs no reply. @param {string} action @param {number} [message] @param {object} [more] */
  change(action, message, more) {
    const intent = { action, message, ...this.place(), ...more };
    return this.#exchange(() => this.#widget.server.change(intent));
  }

  /**
   * Request a reply. Returns the request's id, or null if none can begin now.
   * @param {string} action @param {string} [earlierId]
   */
  ask(action, more = {}, earlierId) {
    if (this.mode.isBusy || this.#isSwitching || this.id === null) return null;
    if (action !== "resend" && !this.editor.tryClose()) return null;
    [this.#count, this.#end] = [PAGE, null];
    this.transcript.toBottom();
    return this.follower.request({ action, ...this.place(), opening: this.composer.opening.value, ...more }, earlierId);
  }

  /** Send the composer's message. If it is empty, ask for the reply that the last message lacks. */
  async send() {
    const { composer, mode } = this;
    if (composer.uploading) return mode.showProblem("Wait until the files are read.");
    // The draft has changed since an unconfirmed send. A fresh frame takes the part that was stored out of the box.
    if (composer.sent && !mode.isBusy && !composer.sentAs && (await this.change("show")).error) return;
    const { text, attachments } = composer.question;
    if (!text.trim() && !attachments.length) return this.lastMessage?.role === "user" && this.ask("regenerate");
    const requestId = this.ask("send", composer.question, composer.sentAs);
    if (requestId) composer.markSent({ request_id: requestId, text, files: attachments.length });
  }

  impersonate() {
    const requestId = this.ask("impersonate", { text: this.composer.box.value });
    if (requestId) this.composer.markSent({ request_id: requestId, isSuggestion: true });
    this.composer.box.focus();
  }

  /** @param {Branch} branch */
  branchAt(branch) {
    if (this.mode.isBusy) this.#widget.page.notify(STILL_WRITING);
    else this.ask("branch", branch);
  }

  /** Switch a message's replies between text and tokens. @param {number | null} parent */
  toggleTokens(parent) {
    if (!this.#tokenViews.delete(parent)) this.#tokenViews.add(parent);
    this.change("show");
  }

  /** Draw another page of messages. @param {"earlier" | "later"} side */
  showMore(side) {
    if (this.#pendingRequests) return;
    this.#count += PAGE;
    if (side === "later") this.#end = (this.#end ?? 0) + PAGE;
    if (this.mode.isBusy) this.follower.poll();
    else this.change("show");
  }

  async showLatest() {
    if (this.#end && this.id) await this.open({ chat: this.id });
    this.transcript.toBottom();
  }

  /** @param {ChatFrame} frame */
  draw(frame) {
    const { composer, transcript, mode } = this;
    this.#widget.find(".waiting").hidden = !frame.waiting;
    if (frame.chat === undefined) return;
    const isOther = frame.chat !== this.id;
    if (isOther) {
      this.id = frame.chat;
      composer.switchTo(frame.chat);
      this.follower.awaited = composer.sent?.request_id ?? null;
    }
    this.#count = frame.count ?? this.#count;
    if (frame.about) transcript.drawCharacter(frame.about);
    composer.settle(frame);
    composer.box.readOnly = Boolean(mode.isBusy && composer.sent?.isSuggestion);
    if (frame.failure && frame.messages?.at(-1)?.error) mode.showProblem(frame.error); // it is shown under its reply
    transcript.draw(frame, !this.#end);
    if (frame.messages) {
      this.#end = frame.end ?? null;
      this.editor.closeIfDetached(frame.messages);
    }
    if (isOther) {
      transcript.toBottom();
      this.#widget.page.setChat(frame.chat);
    }
    this.#updateList(frame, isOther);
  }

  /**
   * During a reply only a new title refreshes the list, so as not to delay the first token.
   * @param {ChatFrame} frame @param {boolean} isOther
   */
  #updateList({ messages, title = "" }, isOther) {
    const state = [this.id, title, messages?.at(-1)?.id].join();
    if (!messages || state === this.#listedState) return;
    if (this.mode.isBusy && !isOther && this.#listedState.includes(title)) return;
    this.#listedState = state;
    this.#widget.page.emit("chats");
  }

  /**
   * Make a request, and draw its frame unless a later request has been made. One that gets no answer is repeated under
   * the same id, because it may have happened, and its caller has to know: to close a form, or to offer Undo.
   * @param {() => Promise<ChatFrame>} request
   */
  async #exchange(request) {
    const isLatest = this.follower.requests.begin();
    this.#pendingRequests++;
    let frame = await request();
    while (frame.error === NO_ANSWER && isLatest() && !this.mode.isBusy) {
      this.mode.showProblem(NO_ANSWER);
      await sleep(RETRY_MS);
      if (isLatest()) frame = await request();
    }
    this.#pendingRequests--;
    if (!isLatest()) return frame;
    this.mode.showProblem(frame.error);
    if (frame.chat === undefined && this.mode.isBusy) this.follower.poll();
    else this.follower.receive(frame);
    return frame;
  }
}
