// What can be done to a chat: send, stop, regenerate, edit and continue.

import { newChat, titleFrom } from "./chat.js";
import { showBanner } from "./dom.js";
import { MessageView } from "./message.js";
import { writeReply } from "./reply.js";

const SAVE_EVERY_MS = 2000;

export class Conversation {
  #app;
  #views = new WeakMap();
  #reply = null;
  #discarded = false;

  /** `app` has the `server`, the `store`, the `models` picker, `open(chat)`, `redraw()` and `announce(text)`. */
  constructor(chat, app) {
    this.chat = chat;
    this.#app = app;
  }

  get busy() {
    return this.#reply !== null;
  }

  get nodes() {
    return this.chat.messages.map((message) => this.#view(message).node);
  }

  send(content) {
    this.chat.title ||= titleFrom(content);
    this.chat.messages.push({ role: "user", content });
    this.#answer();
    this.#save();
  }

  stop() {
    this.#reply?.abort();
  }

  configure(settings) {
    Object.assign(this.chat, settings);
    this.#save();
  }

  async discard() {
    this.#discarded = true;
    this.stop();
    await this.#app.store.remove(this.chat);
  }

  /** The old reply comes back if the new one has nothing to show. */
  async #regenerate() {
    const { messages } = this.chat;
    const old = messages.at(-1).role === "assistant" && messages.pop();
    await this.#answer((reply) => {
      if (reply.content || !old.content) return;
      messages[messages.length - 1] = old;
      if (reply.outcome.error) showBanner(reply.outcome.error);
    });
  }

  /** A new question before the last one starts a new chat, so that the turns after it aren't lost. */
  #edit(message, content) {
    if (this.busy) return showBanner("Stop the reply before you edit a message.");
    const { messages, title } = this.chat;
    const index = messages.indexOf(message);
    if (message.role === "user" && index < messages.length - 2) {
      const earlier = structuredClone(messages.slice(0, index));
      return this.#app.open({ ...newChat(this.chat), title: `${title} (edited)`, messages: earlier }).send(content);
    }
    message.content = content;
    this.#view(message).update();
    return message.role === "user" ? this.#regenerate() : this.#save();
  }

  #answer(onEnd) {
    this.chat.messages.push({ role: "assistant", content: "" });
    return this.#write(onEnd);
  }

  async #write(onEnd) {
    const { server, models } = this.#app;
    const message = this.chat.messages.at(-1);
    const view = this.#view(message);
    const saver = setInterval(() => message.content && this.#save(), SAVE_EVERY_MS);
    this.#reply = new AbortController();
    this.chat.model = models.name;
    const written = writeReply(server, this.chat, this.#reply.signal, (...delta) => view.append(...delta));
    view.update();
    this.#app.redraw({ scroll: true });
    this.#app.announce("The model is replying.");

    await models.watch(written);
    clearInterval(saver);
    message.outcome.context = models.contextOf(message.outcome.model);
    view.update();
    onEnd?.(message);
    await this.#save();
    this.#reply = null;
    this.#app.redraw();
    this.#app.announce("The reply has ended.");
  }

  async #save() {
    if (this.#discarded || !this.chat.messages.length) return;
    await this.#app.store.save(this.chat).catch((error) => {
      const cause = error?.name === "QuotaExceededError" ? "its storage is full" : "its storage failed";
      showBanner(`The browser has not saved this chat: ${cause}. Export the chat before you close the tab.`);
    });
  }

  #view(message) {
    const actions = {
      edit: (content) => this.#edit(message, content),
      regenerate: () => this.#regenerate(),
      continue: () => this.#write(),
    };
    if (!this.#views.has(message)) this.#views.set(message, new MessageView(message, this.#app.server, actions));
    return this.#views.get(message);
  }
}
