// What can be done to a chat. An edit or a regeneration adds a version, so only deleting takes text away.

import { attachmentsOf, isNew, settingsOf, titleFrom } from "./chat.js";
import { Draft } from "./draft.js";
import { writeReply } from "./reply.js";
import { toRequest } from "./request.js";
import { Tray } from "./tray.js";
import { Turns } from "./turns.js";
import { add, childrenOf, remove, show, shownMessages } from "./versions.js";

const SAVE_EVERY_MS = 1000;

export class Conversation {
  #app;
  #reply = null;
  #discarded = false;

  constructor(chat, app, draft) {
    this.#app = app;
    this.chat = chat;
    this.draft = draft ?? new Draft(this.#storedId);
    this.tray = new Tray(this.draft.message.attachments, app, () => {
      this.saveDraft();
      app.composer.noteChange();
    });
    this.turns = new Turns(this, app);
    if (isNew(chat) && this.draft.settings) Object.assign(chat, settingsOf(this.draft.settings));
  }

  get busy() {
    return this.#reply !== null;
  }

  get #storedId() {
    return isNew(this.chat) ? undefined : this.chat.id;
  }

  send() {
    const typed = { content: this.draft.message.content, attachments: this.tray.take() };
    this.draft.message.content = "";
    this.chat.title ||= titleFrom(typed.content) || titleFrom(typed.attachments[0].name);
    this.#ask(typed, shownMessages(this.chat).at(-1)?.id);
  }

  stop() {
    this.#reply?.abort();
  }

  edit(message, typed) {
    if (message.role === "user") return this.#ask(typed, message.parent);
    const { role, reasoning, parent } = message;
    add(this.chat, { role, content: typed.content, reasoning, outcome: { cause: "edited" } }, parent);
    this.#commit();
  }

  /** A reply with no text has nothing to keep, so it is written again in place. */
  regenerate(reply) {
    const isEmpty = !reply.content && !reply.reasoning && !childrenOf(this.chat, reply).length;
    this.write(isEmpty ? reply : add(this.chat, { role: "assistant", content: "" }, reply.parent));
  }

  show(message) {
    show(this.chat, message);
    this.#app.redraw();
    this.#save({ isActivity: false });
  }

  async remove(message) {
    const removed = remove(this.chat, message);
    const files = attachmentsOf(removed);
    for (const { id } of removed) delete this.draft.edits[id];
    if (!this.chat.messages.length) this.chat.title = "";
    this.turns.forget(removed);
    await this.#commit();
    await this.#app.store.release(files);
  }

  configure(settings) {
    Object.assign(this.chat, settings);
    this.draft.hasOwnSettings = true;
    this.#commit();
  }

  saveDraft() {
    this.draft.settings = isNew(this.chat) ? settingsOf(this.chat) : null;
    if (!this.#discarded) this.draft.save(this.#storedId);
  }

  async discard() {
    this.#discarded = true;
    this.stop();
    this.draft.discard();
    await this.#app.store.remove(this.chat);
    await this.#app.store.release(this.draft.attachments);
  }

  /** Has the model write the last shown message, or go on with it. */
  async write(message) {
    const { server, models, store } = this.#app;
    const view = this.turns.viewOf(message);
    const saver = setInterval(() => (message.content || message.reasoning) && this.#save(), SAVE_EVERY_MS);
    this.#reply = new AbortController();
    this.chat.model = models.name;
    message.outcome = { model: models.name, cause: "interrupted" }; // what a reload would leave
    const request = toRequest(this.chat, shownMessages(this.chat), store.attachments, models.thinks);
    const written = writeReply(server, request, message, this.#reply.signal, (...delta) => view.append(...delta));
    view.update();
    this.#commit({ scroll: true });
    this.#app.announce("The model is replying.");

    const watched = models.watch(written);
    await written;
    clearInterval(saver);
    this.chat.model ||= message.outcome.model;
    await this.#noteContext(message);
    this.#reply = null;
    this.#app.redraw();
    this.#app.announce(message.outcome.error ?? "The reply has ended.");
    // The server may be frozen, so nothing above waits for it.
    const { outcome } = message;
    await watched;
    if (outcome.tokens && outcome.context !== models.contextOf(outcome.model)) await this.#noteContext(message);
  }

  #ask({ content, attachments }, parent) {
    const question = add(this.chat, { role: "user", content, ...(attachments.length && { attachments }) }, parent);
    this.write(add(this.chat, { role: "assistant", content: "" }, question.id));
  }

  #noteContext(message) {
    message.outcome.context = this.#app.models.contextOf(message.outcome.model);
    this.turns.viewOf(message).update();
    return this.#save();
  }

  #commit(how) {
    this.#app.redraw(how);
    return this.#save();
  }

  /** The draft is stored after the chat, so that sent text is always in one of them. */
  async #save({ isActivity = true } = {}) {
    if (this.#discarded) return;
    if (isActivity) this.chat.updated = Date.now();
    if (!isNew(this.chat)) await this.#app.store.save(this.chat);
    this.saveDraft();
  }
}
