// The shown messages of one chat, with their open edits and what their buttons do.

import { showNews } from "./banners.js";
import { createEditor } from "./editor.js";
import { MessageView } from "./message.js";
import { shownTurns, versionsOf } from "./versions.js";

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
    const { chat, draft, busy } = this.#conversation;
    const turns = shownTurns(chat);
    return turns.map(({ message, versions }, index) => {
      const view = this.viewOf(message);
      view.showPlace(versions.indexOf(message), versions.length);
      view.showRemedies(index === turns.length - 1 && index && !busy ? remedies(message, chat, index > 1) : []);
      if (draft.edits[message.id]) this.#editorOf(message);
      return view.node;
    });
  }

  viewOf(message) {
    const create = () => new MessageView(message, this.#app, (action) => this.#act(action, message));
    if (!this.#views.has(message)) this.#views.set(message, create());
    return this.#views.get(message);
  }

  get trays() {
    return Array.from(this.#editors.values(), (editor) => editor.tray);
  }

  forget(messages) {
    for (const message of messages) [this.#views, this.#editors].forEach((known) => known.delete(message));
  }

  #act(action, message) {
    const conversation = this.#conversation;
    const question = conversation.chat.messages.find(({ id }) => id === message.parent);
    const actions = {
      previous: () => this.#step(message, -1, action),
      next: () => this.#step(message, 1, action),
      edit: () => this.#edit(message),
      delete: () => this.#delete(message),
      "edit-question": () => this.#edit(question),
      "delete-question": () => this.#delete(question),
      regenerate: () => this.#withModel(() => conversation.regenerate(message)),
      continue: () => this.#withModel(() => conversation.write(message)),
      trim: () => this.#withModel(() => this.#trim(message)),
    };
    if (!conversation.busy) actions[action]();
  }

  #step(message, distance, button) {
    const versions = versionsOf(this.#conversation.chat, message);
    const other = versions[versions.indexOf(message) + distance];
    if (!other) return;
    this.#app.transcript.stayPut();
    this.#conversation.show(other);
    this.viewOf(other).focus(button);
  }

  #delete(message) {
    const what = message.role === "user" ? "this message and its replies" : "this reply";
    if (confirm(`Delete ${what}? The turns after it stay.`)) this.#conversation.remove(message);
  }

  #trim(reply) {
    this.#conversation.configure({ trims: true });
    if (reply.content) this.#conversation.write(reply);
    else this.#conversation.regenerate(reply);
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
      onChange: () => conversation.saveDraft(),
      onSave: () => {
        if (conversation.busy) throw new Error("Stop the reply before you save the edit.");
        if (message.role === "user") this.#app.models.check();
        this.#closeEditor(message);
        conversation.edit(message, typed);
      },
      onCancel: () => {
        this.#closeEditor(message);
        conversation.saveDraft();
        this.#app.store.release(typed.attachments);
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

/** Returns the names of the buttons to offer after a chat's last reply has failed or filled the context. */
function remedies({ outcome }, { trims }, hasEarlierTurns) {
  const { cause, code } = outcome ?? {};
  const isTooLong = cause === "context_full" || code === "context_length_exceeded";
  const trimming = isTooLong && hasEarlierTurns && !trims ? ["trim"] : [];
  return cause === "error" ? [...trimming, "regenerate", "edit-question", "delete-question"] : trimming;
}
