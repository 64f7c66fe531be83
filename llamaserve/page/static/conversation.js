// What can be done to a chat. An edit or a regeneration adds a version, so only deleting takes text away.

import { attachmentsOf, isNew, settingsOf } from "./chat.js";
import { Draft } from "./draft.js";
import { isEmpty, isTooLong, writeReply } from "./reply.js";
import { rename, withTitle } from "./titles.js";
import { Tray } from "./tray.js";
import { Turns } from "./turns.js";
import { add, childrenOf, parentOf, remove, show, shownMessages, versionsOf } from "./versions.js";

const SAVE_EVERY_MS = 1000;

export class Conversation {
  failure = null; // after a regeneration that gave no text, its `outcome` and the `reply` that is shown in its place
  #app;
  #reply = null;
  #saves = 0; // that have not ended
  #isClosed = false;

  constructor(chat, app) {
    this.#app = app;
    this.chat = chat;
    this.draft = new Draft(this.#storedId);
    this.tray = new Tray(this.draft.message, app, {
      earlier: () => shownMessages(this.chat),
      onChange: () => {
        this.saveDraft();
        app.composer.noteChange();
      },
    });
    this.turns = new Turns(this, app);
    if (isNew(chat) && this.draft.settings) Object.assign(chat, settingsOf(this.draft.settings));
    this.#keepEdits((id) => chat.messages.find((message) => message.id === id));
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
    const last = shownMessages(this.chat).at(-1);
    const isUnanswered = last?.role === "assistant" && !last.content && last.outcome?.cause !== "deleted";
    if (isUnanswered) this.#goBack(last, this.#answerBeside(last));
    this.#ask(typed, shownMessages(this.chat).at(-1)?.id);
  }

  stop() {
    this.#reply?.abort();
  }

  edit(message, typed) {
    if (message.role === "user") return this.#ask(typed, message.parent);
    const { role, reasoning, parent } = message;
    const edited = { role, content: typed.content, reasoning, outcome: { cause: "edited" } };
    this.#change(() => add(this.chat, edited, parent));
    this.#commit();
  }

  /** A reply with no text has nothing to keep, so it is written again in place. */
  regenerate(reply) {
    if (isEmpty(reply) && !childrenOf(this.chat, reply).length) this.#write(reply, this.#answerBeside(reply));
    else this.#write(add(this.chat, { role: "assistant", content: "" }, reply.parent), reply);
  }

  /** Has the model go on with the last reply, or with its thinking. */
  continue(reply) {
    this.#write(reply);
  }

  show(message) {
    this.#change(() => show(this.chat, message));
    this.#app.redraw();
    this.#save({ isActivity: false });
  }

  async remove(message) {
    const before = new Map(this.chat.messages.map((each) => [each.id, each])); // later turns may get new ids
    const removed = this.#change(() => remove(this.chat, message));
    this.#keepEdits((id) => !removed.includes(before.get(id)) && before.get(id));
    this.turns.forget(removed);
    await this.#commit();
    await this.#app.store.release(attachmentsOf(removed));
  }

  rename(name) {
    rename(this.chat, name);
    this.#app.redraw();
    this.#save({ isActivity: false });
  }

  configure(settings) {
    Object.assign(this.chat, settings);
    this.draft.hasOwnSettings = true;
    this.#commit();
  }

  /** Takes up what another tab has stored, unless this one is in the middle of a change. Returns whether it did. */
  follow() {
    const [before, stored] = [this.chat, this.#app.store.find(this.chat.id)];
    if (!stored || stored === before || this.busy || this.#saves) return false;
    [this.chat, this.turns, this.failure] = [stored, new Turns(this, this.#app), null];
    const roleOf = (id) => before.messages.find((message) => message.id === id)?.role;
    this.#keepEdits((id) => stored.messages.find((message) => message.id === id && message.role === roleOf(id)));
    return true;
  }

  /** Adds texts and their attachments to the end of the next message. */
  addToDraft(texts) {
    const { message } = this.draft;
    message.content = [message, ...texts].map(({ content }) => content).filter(Boolean).join("\n\n");
    this.tray.include(attachmentsOf(texts));
    this.saveDraft();
    this.#app.composer.showText(this);
  }

  saveDraft() {
    this.draft.settings = isNew(this.chat) ? settingsOf(this.chat) : null;
    if (!this.#isClosed) this.draft.save(this.#storedId);
  }

  /** Stops the reply and all saving, since the chat is deleted. */
  close() {
    this.#isClosed = true;
    this.stop();
    this.draft.discard();
  }

  #ask({ content, attachments }, parent) {
    const asked = { role: "user", content, ...(attachments.length && { attachments }) };
    const question = this.#change(() => add(this.chat, asked, parent));
    this.#write(add(this.chat, { role: "assistant", content: "" }, question.id));
  }

  /** Has the model write the last shown message. If it writes nothing, the version `fallback` is shown again. */
  async #write(message, fallback) {
    const { models } = this.#app;
    const [view, question] = [this.turns.viewOf(message), parentOf(this.chat, message)];
    const outcome = { model: models.name, cause: "interrupted" }; // what a reload would leave
    message.outcome = outcome;
    this.chat.model = models.name;
    this.failure = null;
    this.#reply = new AbortController();
    const written = this.#stream(message, view, { storesEmpty: !fallback });
    view.update();
    this.#app.redraw({ scroll: true });
    this.#app.announce("The model is replying.");

    const watched = models.watch(written);
    await written;
    this.chat.model ||= outcome.model;
    if (fallback && isEmpty(message)) {
      this.#goBack(message, fallback);
      this.failure = { reply: fallback, outcome };
    }
    await this.#note(view, outcome, { context: models.contextOf(outcome.model) });
    this.#reply = null;
    this.#app.redraw();
    if (this.failure) this.turns.scrollToFailure();
    this.#app.announce(outcome.error ?? "The reply has ended.");

    await watched; // the server may be frozen, so nothing above waits for it
    await this.#completeOutcome(view, outcome, question ? [question, message] : [message]);
  }

  /** Stores the reply as it grows. A reload must not find an empty version in place of a good one. */
  async #stream(message, view, { storesEmpty }) {
    const saver = setInterval(() => isEmpty(message) || this.#save(), SAVE_EVERY_MS);
    let isStored = storesEmpty;
    if (isStored) this.#save();
    await writeReply(this.#app, this.chat, this.#reply.signal, (...delta) => {
      view.append(...delta);
      if (isStored || isEmpty(message)) return;
      isStored = true;
      this.#save();
    });
    clearInterval(saver);
  }

  /** Adds the loaded model's context, and for a chat that was too long, whether its last `turn` would fit alone. */
  async #completeOutcome(view, outcome, turn) {
    const context = this.#app.models.contextOf(outcome.model);
    if (outcome.tokens && outcome.context !== context) await this.#note(view, outcome, { context });
    if (!isTooLong(outcome)) return;
    const tokens = await this.#app.counter.ofMessages({ ...this.chat, model: outcome.model }, turn);
    await this.#note(view, outcome, { fitsAlone: tokens < context });
  }

  #note(view, outcome, facts) {
    Object.assign(outcome, facts);
    view.update();
    return this.#save();
  }

  #answerBeside(reply) {
    return versionsOf(this.chat, reply).findLast((version) => version.content);
  }

  /** Shows `fallback`, if there is one, in place of a version that has no answer. */
  #goBack(reply, fallback) {
    if (!fallback) return;
    if (isEmpty(reply) && !this.draft.edits[reply.id]) remove(this.chat, reply);
    show(this.chat, fallback);
  }

  /** Files each open edit under the message that `messageOf` gives for its id. With none, it joins the next message. */
  #keepEdits(messageOf) {
    const edits = Object.entries(this.draft.edits).map(([id, typed]) => [messageOf(Number(id))?.id, typed]);
    if (!edits.length) return;
    this.draft.edits = Object.fromEntries(edits.filter(([id]) => id));
    this.addToDraft(edits.filter(([id]) => !id).map(([, typed]) => typed));
  }

  #change(change) {
    this.failure = null;
    return withTitle(this.chat, change);
  }

  #commit() {
    this.#app.redraw();
    return this.#save();
  }

  /** The draft is stored after the chat, so that sent text is always in one of them. */
  async #save({ isActivity = true } = {}) {
    if (this.#isClosed) return;
    if (isActivity) this.chat.updated = Date.now();
    this.#saves += 1;
    if (!isNew(this.chat)) await this.#app.store.save(this.chat);
    this.#saves -= 1;
    this.saveDraft();
  }
}
