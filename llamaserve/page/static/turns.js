// The shown messages of one chat, with their open edits and what their buttons do.

import { showNews } from "./banners.js";
import { createEditor } from "./editor.js";
import { MessageView } from "./message.js";
import { isTooLong } from "./reply.js";
import { childrenOf, parentOf, shownMessages, shownTurns, versionsOf } from "./versions.js";

export class Turns {
  #conversation;
  #app;
  #views = new WeakMap();
  #editors = new Map();

  constructor(conversation, app) {
    this.#conversation = conversation;
    this.#app = app;
  }

  /** Brings each shown message's node up to date, and returns them. */
  draw() {
    const { chat, draft, busy, failure } = this.#conversation;
    const turns = shownTurns(chat);
    return turns.map(({ message, versions }, index) => {
      const view = this.viewOf(message);
      view.showPlace(versions.indexOf(message), versions.length);
      const failed = failure?.reply === message ? failure.outcome : null;
      const outcome = failed ?? (index === turns.length - 1 && message.outcome);
      view.showFailure(failed);
      view.showRemedies(outcome && index && !busy ? remedies(outcome, chat, index > 1) : []);
      if (draft.edits[message.id]) this.#editorOf(message);
      return view.node;
    });
  }

  viewOf(message) {
    const create = () => new MessageView(message, this.#app, (action) => this.#act(action, message));
    if (!this.#views.has(message)) this.#views.set(message, create());
    return this.#views.get(message);
  }

  /** Scrolls to why a regeneration failed, since the turns after it have come back. */
  scrollToFailure() {
    const { notes } = this.viewOf(this.#conversation.failure.reply);
    if (notes.isConnected) this.#app.transcript.scrollTo(notes);
  }

  get trays() {
    return Array.from(this.#editors.values(), (editor) => editor.tray);
  }

  forget(messages) {
    for (const message of messages) [this.#views, this.#editors].forEach((known) => known.delete(message));
  }

  #act(action, message) {
    const conversation = this.#conversation;
    const question = parentOf(conversation.chat, message);
    const actions = {
      previous: () => this.#step(message, -1, action),
      next: () => this.#step(message, 1, action),
      edit: () => this.#edit(message),
      delete: () => this.#delete(message),
      "edit-question": () => this.#edit(question),
      "delete-question": () => this.#delete(question),
      regenerate: () => this.#withModel(() => conversation.regenerate(message)),
      continue: () => this.#withModel(() => conversation.continue(message)),
      trim: () => this.#withModel(() => this.#trim(message)),
    };
    if (!conversation.busy) actions[action]();
  }

  #step(message, distance, button) {
    const versions = versionsOf(this.#conversation.chat, message);
    const other = versions[versions.indexOf(message) + distance];
    if (!other) return;
    this.#app.transcript.holdPlace();
    this.#conversation.show(other);
    this.viewOf(other).focus(button);
  }

  #delete(message) {
    if (confirm(deletionQuestion(this.#conversation.chat, message))) this.#conversation.remove(message);
  }

  #trim(reply) {
    const conversation = this.#conversation;
    const wasCut = conversation.failure?.reply !== reply && (reply.content || reply.reasoning);
    conversation.configure({ trims: true });
    if (wasCut) conversation.continue(reply);
    else conversation.regenerate(reply);
  }

  #withModel(action) {
    try {
      this.#app.models.check();
    } catch (error) {
      return showNews("model", error.message);
    }
    action();
  }

  #edit(message) {
    const { content, attachments = [] } = message;
    this.#conversation.draft.edits[message.id] ??= { content, attachments: structuredClone(attachments) };
    this.#conversation.saveDraft();
    this.#app.transcript.stayPut();
    this.#editorOf(message).form.querySelector("textarea").focus();
  }

  #editorOf(message) {
    if (this.#editors.has(message)) return this.#editors.get(message);
    const conversation = this.#conversation;
    const typed = conversation.draft.edits[message.id];
    const editor = createEditor(typed, this.#app, {
      takesFiles: message.role === "user",
      earlier: () => shownMessages(conversation.chat).filter(({ id }) => id < message.id),
      onChange: () => conversation.saveDraft(),
      onSave: () => {
        if (conversation.busy) throw new Error("Stop the reply before you save the edit.");
        if (message.role === "user") this.#app.models.check();
        this.#closeEditor(message);
        conversation.edit(message, typed);
      },
      onEscape: () => {
        if (conversation.busy) return conversation.stop();
        const isChanged = typed.content !== message.content || idsOf(typed) !== idsOf(message);
        if (!isChanged || confirm("Discard your changes?")) editor.form.cancel.click();
      },
      onCancel: () => {
        this.#closeEditor(message);
        conversation.saveDraft();
        this.#app.store.release(typed.attachments);
        this.#app.followStore();
      },
    });
    this.viewOf(message).node.append(editor.form);
    this.#editors.set(message, editor);
    return editor;
  }

  #closeEditor(message) {
    this.#editors.get(message).form.remove();
    this.#editors.delete(message);
    delete this.#conversation.draft.edits[message.id];
    this.viewOf(message).focus("edit");
  }
}

const idsOf = ({ attachments = [] }) => String(attachments.map(({ id }) => id));

function deletionQuestion(chat, message) {
  const isQuestion = message.role === "user";
  const what = isQuestion ? "message and its replies" : "reply";
  if (versionsOf(chat, message).length === 1) return `Delete this ${what}? The turns after it stay.`;
  const replies = isQuestion ? childrenOf(chat, message) : [message];
  const question = `Delete this version of the ${what}?`;
  const hasLaterTurns = replies.some((reply) => childrenOf(chat, reply).length);
  return hasLaterTurns ? `${question} Its later turns move to the end of another version.` : question;
}

/** Returns the names of the buttons that can lead on after a reply has failed or filled the context. */
function remedies(outcome, { trims, model }, hasEarlierTurns) {
  const ownMessage = outcome.cause === "error" ? ["edit-question", "delete-question"] : [];
  const again = outcome.cause === "error" ? ["regenerate"] : [];
  if (!isTooLong(outcome) || model !== outcome.model) return [...again, ...ownMessage];
  const trimmingHelps = hasEarlierTurns && outcome.fitsAlone;
  return [...(trimmingHelps ? (trims ? again : ["trim"]) : []), ...ownMessage];
}
