// Joins the page's parts. The address's fragment names the open chat.

import { clearBanner, showBanner, showNews } from "./banners.js";
import { isNew, newChat, settingsOf } from "./chat.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { TokenCounter } from "./counter.js";
import { byId, download, hasMouse } from "./dom.js";
import { isDrawerOpen, listenToDrawer, setDrawer } from "./drawer.js";
import { Library } from "./library.js";
import { RequestLimits } from "./limits.js";
import { toMarkdown } from "./markdown-export.js";
import { ModelPicker } from "./models.js";
import { Server } from "./server.js";
import { editSettings } from "./settings.js";
import { addressOf, Sidebar } from "./sidebar.js";
import { Store } from "./store.js";
import { typedIn } from "./stored-drafts.js";
import { titleOf } from "./titles.js";
import { Transcript } from "./transcript.js";
import { forkOf } from "./versions.js";

class App {
  server = new Server();
  limits = new RequestLimits(this.server);
  store = new Store(() => this.followStore(), (id) => this.#followDeletion(id));
  models = new ModelPicker(this.server, (model) => this.current.configure({ model }), () => this.#followModel());
  counter = new TokenCounter(this);
  transcript = new Transcript();
  composer = new Composer(this);
  #sidebar = new Sidebar(this);
  #conversations = new Set();
  #blank = this.#conversationOf(newChat());
  current = this.#blank;
  isLoaded = false;

  async start() {
    this.#listenToButtons();
    this.#listenToKeys();
    listenToDrawer();
    new Library(this);
    this.models.refresh();
    await this.store.load();
    this.isLoaded = true;
    byId("prompt").readOnly = false; // until now, it was not known whose draft this is
    this.#openAddress();
    addEventListener("hashchange", () => this.#openAddress());
    addEventListener("focus", () => this.models.refreshIfOld());
  }

  /** Opens a chat as it was left, at a search's `hit` if there is one. A `hiddenHit` is only offered. */
  visit(chatId, hit, hiddenHit) {
    const chat = this.store.find(chatId);
    if (chatId !== this.current.chat.id) history.pushState(null, "", addressOf(chat));
    this.#open(this.#conversationOf(chat));
    const hidden = this.#messageOf(hiddenHit);
    this.#scrollTo(this.#messageOf(hit) ?? (hidden && forkOf(this.current.chat, hidden)), hit?.word);
    if (!hidden) return;
    const action = { label: "Show that version", run: () => this.#showHidden(hiddenHit) };
    showBanner("hit", `A version that is not shown has: ${hiddenHit.snippet.join("")}`, action);
  }

  /** Goes to the new chat, with another model if one is given. */
  chatWith(model) {
    setDrawer(false);
    if (!isNew(this.current.chat)) history.pushState(null, "", location.pathname);
    this.#openNew(this.current.chat);
    if (model) this.current.configure({ model });
    byId("prompt").focus();
  }

  rename(chatId, name) {
    const chat = this.store.find(chatId);
    if (chat) this.#conversationOf(chat).rename(name);
  }

  async delete(chatId) {
    const chat = this.store.find(chatId);
    if (!chat) return;
    const doomed = this.#conversationOf(chat);
    this.#close(doomed);
    await this.store.remove(doomed.chat).catch(() => showNews("delete", "The browser could not delete the chat."));
    await this.store.release(doomed.draft.attachments);
  }

  redraw({ scroll = false } = {}) {
    if (!this.isLoaded) return;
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
    if (!scroll) return;
    clearBanner("hit");
    this.transcript.scrollToBottom();
  }

  /** Takes up another tab's changes to the open chat, unless this tab is in the middle of its own. */
  followStore() {
    const engaged = this.transcript.isBeingEdited || byId("settings").open;
    this.redraw({ scroll: !engaged && this.current.follow() });
  }

  announce(text) {
    byId("announcement").textContent = text;
  }

  #open(conversation) {
    this.current = conversation;
    this.redraw({ scroll: true });
    if (conversation.draft.openSettings) editSettings(conversation);
  }

  #close(conversation) {
    conversation.close();
    this.#conversations.delete(conversation);
    if (conversation === this.current) this.#openNew(conversation.chat);
  }

  #messageOf(hit) {
    return this.current.chat.messages.find(({ id }) => id === hit?.id);
  }

  #scrollTo(message, word) {
    if (message) this.transcript.scrollTo(this.current.turns.viewOf(message).node, word);
  }

  #showHidden(hit) {
    const message = this.#messageOf(hit);
    if (this.current.busy) return showNews("busy", "Stop the reply before you switch to another version.");
    clearBanner("hit");
    if (message) this.current.show(message);
    this.#scrollTo(message, hit.word);
  }

  /**
   * There is one new chat at a time. It takes the settings of `example`, unless it was given its own.
   * Leaving out old turns is not passed on, since that was chosen for one long chat.
   */
  #openNew(example) {
    const blank = this.#newChat();
    if (example && !blank.draft.hasOwnSettings) {
      Object.assign(blank.chat, settingsOf(example), { trims: false });
      blank.saveDraft();
    }
    this.#open(blank);
  }

  #newChat() {
    if (!isNew(this.#blank.chat)) this.#blank = this.#conversationOf(newChat());
    return this.#blank;
  }

  #openAddress() {
    const { chats } = this.store;
    const named = location.hash && chats.find((chat) => addressOf(chat) === location.hash);
    if (named) this.#open(this.#conversationOf(named));
    else this.#openNew(this.#blank.draft.settings ? null : chats[0]);
  }

  #conversationOf(chat) {
    const conversation = this.#known(chat.id) ?? new Conversation(chat, this);
    this.#conversations.add(conversation);
    conversation.follow();
    return conversation;
  }

  #known(chatId) {
    return [...this.#conversations].find(({ chat }) => chat.id === chatId);
  }

  /** Closes a chat that another tab has deleted. What was typed in it here goes to the new chat. */
  #followDeletion(chatId) {
    const deleted = this.#known(chatId);
    if (!deleted) return;
    const [wasOpen, { draft }] = [deleted === this.current, deleted];
    if (wasOpen) byId("settings").close();
    this.#close(deleted);
    if (draft.hasText) this.#newChat().addToDraft(typedIn(draft));
    const kept = draft.hasText ? " What you had typed there is now in the new chat." : "";
    if (wasOpen || kept) showNews("delete", `"${titleOf(deleted.chat)}" was deleted in another tab.${kept}`);
  }

  #followModel() {
    if (!this.isLoaded) return;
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
    byId("open-library").addEventListener("click", () => this.server.allowAsking());
    byId("settings").onclose = () => this.followStore();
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
      else if (!target.closest("#search")) this.current.stop();
    });
  }
}

new App().start();
