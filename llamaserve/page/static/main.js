// Joins the page's parts. The address's fragment names the open chat.

import { showNews } from "./banners.js";
import { isNew, newChat, settingsOf, titleOf } from "./chat.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { TokenCounter } from "./counter.js";
import { byId, download, hasMouse } from "./dom.js";
import { isDrawerOpen, listenToDrawer, setDrawer } from "./drawer.js";
import { toMarkdown } from "./exports.js";
import { Library } from "./library.js";
import { ModelPicker } from "./models.js";
import { Server } from "./server.js";
import { editSettings } from "./settings.js";
import { addressOf, Sidebar } from "./sidebar.js";
import { Store } from "./store.js";
import { Transcript } from "./transcript.js";
import { shownMessages } from "./versions.js";

class App {
  server = new Server();
  store = new Store(() => this.#followStore());
  models = new ModelPicker(this.server, (model) => this.current.configure({ model }), () => this.#followModel());
  counter = new TokenCounter(this);
  transcript = new Transcript();
  composer = new Composer(this);
  #sidebar = new Sidebar(this);
  #conversations = new WeakMap();
  #blank = this.#conversationOf(newChat());
  current = this.#blank;
  #isLoaded = false;

  async start() {
    this.#listenToButtons();
    this.#listenToKeys();
    listenToDrawer();
    new Library(this);
    this.models.refresh();
    await this.store.load();
    this.#isLoaded = true;
    byId("prompt").readOnly = false; // until now, it was not known whose draft this is
    this.#openAddress();
    addEventListener("hashchange", () => this.#openAddress());
    addEventListener("focus", () => this.models.refreshIfOld());
  }

  /** Opens a chat, at one of its messages if that is given. */
  visit(chatId, messageId) {
    const chat = this.store.find(chatId);
    if (chat !== this.current.chat) history.pushState(null, "", addressOf(chat));
    this.#open(this.#conversationOf(chat));
    const message = chat.messages.find(({ id }) => id === messageId);
    if (!message) return;
    if (!this.current.busy && !shownMessages(chat).includes(message)) this.current.show(message);
    this.transcript.scrollTo(this.current.turns.viewOf(message).node);
  }

  /** Goes to the new chat, with another model if one is given. */
  chatWith(model) {
    setDrawer(false);
    if (!isNew(this.current.chat)) history.pushState(null, "", location.pathname);
    this.#openNew(this.current.chat);
    if (model) this.current.configure({ model });
    byId("prompt").focus();
  }

  async delete(chatId) {
    const doomed = this.#conversationOf(this.store.find(chatId));
    if (chatId === this.current.chat.id) this.#openNew(doomed.chat);
    await doomed.discard().catch(() => showNews("delete", "The browser could not delete the chat."));
  }

  redraw({ scroll = false } = {}) {
    if (!this.#isLoaded) return;
    const { chat } = this.current;
    const focused = document.activeElement;
    const address = isNew(chat) ? "" : addressOf(chat);
    if (location.hash !== address) history.replaceState(null, "", address || location.pathname);
    document.title = chat.title ? `${chat.title} · llamaserve` : "llamaserve";
    byId("export-chat").disabled = !chat.messages.length;
    this.models.show(chat.model, !isNew(chat));
    this.transcript.draw(this.current);
    this.composer.draw();
    this.#sidebar.draw();
    if (!focused.checkVisibility() && hasMouse()) byId("prompt").focus();
    if (scroll) this.transcript.scrollToBottom();
  }

  announce(text) {
    byId("announcement").textContent = text;
  }

  #open(conversation) {
    this.current = conversation;
    this.redraw({ scroll: true });
    if (conversation.draft.openSettings) editSettings(conversation);
  }

  /** There is one new chat at a time. It takes the settings of `example`, unless it was given its own. */
  #openNew(example) {
    if (!isNew(this.#blank.chat)) this.#blank = this.#conversationOf(newChat());
    if (example && !this.#blank.draft.hasOwnSettings) {
      Object.assign(this.#blank.chat, settingsOf(example));
      this.#blank.saveDraft();
    }
    this.#open(this.#blank);
  }

  #openAddress() {
    const { chats } = this.store;
    const named = location.hash && chats.find((chat) => addressOf(chat) === location.hash);
    if (named) this.#open(this.#conversationOf(named));
    else this.#openNew(this.#blank.draft.settings ? null : chats[0]);
  }

  #conversationOf(chat, draft) {
    if (!this.#conversations.has(chat)) this.#conversations.set(chat, new Conversation(chat, this, draft));
    return this.#conversations.get(chat);
  }

  /** Takes up another tab's changes to the open chat, unless this tab is in the middle of its own. */
  #followStore() {
    const stored = this.store.find(this.current.chat.id);
    const engaged = this.current.busy || this.transcript.isBeingEdited || byId("settings").open;
    if (!stored || stored === this.current.chat || engaged) this.redraw();
    else this.#open(this.#conversationOf(stored, this.current.draft));
  }

  #followModel() {
    if (!this.#isLoaded) return;
    this.counter.forget();
    this.composer.draw();
    for (const tray of [this.current.tray, ...this.current.turns.trays]) tray.price();
  }

  #listenToButtons() {
    byId("new-chat").onclick = () => this.chatWith();
    byId("export-chat").onclick = async () => {
      const { chat } = this.current;
      download(`${titleOf(chat)}.md`, await toMarkdown(chat, this.store.attachments));
    };
    byId("open-settings").onclick = () => editSettings(this.current);
  }

  #listenToKeys() {
    addEventListener("keydown", (event) => {
      const { key, target } = event;
      if (event.isComposing || document.querySelector("dialog[open]")) return;
      if (key === "k" && (event.ctrlKey || event.metaKey)) {
        event.preventDefault();
        setDrawer(byId("menu").checkVisibility());
        byId("search").select();
      }
      if (key !== "Escape") return;
      if (isDrawerOpen()) setDrawer(false);
      else if (!target.closest("#search, .editor")) this.current.stop();
    });
  }
}

new App().start();
