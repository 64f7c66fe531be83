// Joins the page's parts. The address's fragment names the open chat.

import { newChat, toMarkdown } from "./chat.js";
import { Conversation } from "./conversation.js";
import { byId, download, onEnter, showBanner } from "./dom.js";
import { ModelPicker } from "./models.js";
import { Server } from "./server.js";
import { askForSettings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Store } from "./store.js";

class App {
  server = new Server();
  store = new Store(() => this.#followStore());
  models = new ModelPicker(this.server, (model) => this.#current.configure({ model }));
  #sidebar = new Sidebar(this.store, (id) => this.#delete(id));
  #conversations = new WeakMap();
  #current = this.#conversationOf(newChat());
  #atBottom = true;

  async start() {
    this.#listenToComposer();
    this.#listenToButtons();
    this.#followGrowth();
    const listed = this.models.refresh().catch((error) => showBanner(error.message));
    const wanted = location.hash;
    await this.store.load().catch(() => showBanner("This browser can't store chats. Export a chat to keep it."));
    if (!this.#current.busy) this.#openAddress(wanted);
    addEventListener("hashchange", ({ newURL }) => this.#openAddress(new URL(newURL).hash));
    await listed;
    addEventListener("focus", () => byId("model").value && this.models.follow());
  }

  open(chat) {
    this.#current = this.#conversationOf(chat);
    this.models.show(chat.model);
    this.redraw({ scroll: true });
    return this.#current;
  }

  redraw({ scroll = false } = {}) {
    const { chat, busy, nodes } = this.#current;
    const focused = document.activeElement;
    showOnly(byId("transcript"), nodes);
    byId("transcript").ariaBusy = busy;
    byId("send").hidden = busy;
    byId("stop").hidden = !busy;
    byId("export-chat").disabled = !nodes.length;
    document.title = chat.title ? `${chat.title} · llamaserve` : "llamaserve";
    history.replaceState(null, "", nodes.length ? `#${encodeURIComponent(chat.id)}` : location.pathname);
    this.#sidebar.draw(chat);
    if (!focused.checkVisibility() && matchMedia("(pointer: fine)").matches) byId("prompt").focus();
    if (scroll) this.#scrollToBottom();
  }

  announce(text) {
    byId("announcement").textContent = text;
  }

  #conversationOf(chat) {
    if (!this.#conversations.has(chat)) this.#conversations.set(chat, new Conversation(chat, this));
    return this.#conversations.get(chat);
  }

  #openAddress(fragment) {
    const named = this.store.chats.find((chat) => `#${encodeURIComponent(chat.id)}` === fragment);
    this.open(named ?? newChat(this.store.chats[0]));
  }

  /** Takes up another tab's changes to the open chat, unless this tab is in the middle of its own. */
  #followStore() {
    const stored = this.store.find(this.#current.chat.id);
    const engaged = this.#current.busy || document.querySelector("article form:not([hidden])");
    if (stored && stored !== this.#current.chat && !engaged) this.open(stored);
    else this.redraw();
  }

  async #delete(id) {
    const doomed = this.store.find(id);
    if (id === this.#current.chat.id) this.open(newChat(doomed));
    await this.#conversationOf(doomed).discard().catch(() => showBanner("The browser could not delete the chat."));
  }

  #listenToComposer() {
    const prompt = byId("prompt");
    onEnter(prompt, () => byId("composer").requestSubmit());
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      if (this.#current.busy || !prompt.value.trim()) return;
      this.#current.send(prompt.value);
      prompt.value = "";
    };
    byId("stop").onclick = () => this.#current.stop();
    addEventListener("keydown", ({ key, target }) => {
      if (key === "Escape" && !target.closest("dialog, article form")) this.#current.stop();
    });
  }

  #listenToButtons() {
    byId("new-chat").onclick = () => {
      history.pushState(null, "", location.pathname);
      this.open(newChat(this.#current.chat));
      byId("prompt").focus();
    };
    byId("export-chat").onclick = () => download(`${this.#current.chat.title}.md`, toMarkdown(this.#current.chat));
    byId("open-settings").onclick = async () => {
      const settings = await askForSettings(this.#current.chat);
      if (settings) this.#current.configure(settings);
    };
  }

  /** Keeps the end of a growing reply in view until the reader scrolls up. */
  #followGrowth() {
    const scroller = byId("scroller");
    let previousTop = 0;
    scroller.onscroll = () => {
      const nearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
      if (nearEnd || scroller.scrollTop < previousTop) this.#atBottom = nearEnd;
      previousTop = scroller.scrollTop;
    };
    new ResizeObserver(() => this.#atBottom && this.#scrollToBottom()).observe(byId("transcript"));
  }

  #scrollToBottom() {
    this.#atBottom = true;
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
  }
}

/** Like replaceChildren, but a node that stays keeps its focus and selection. */
function showOnly(parent, nodes) {
  const kept = nodes.findIndex((node, index) => parent.children[index] !== node);
  const count = kept === -1 ? nodes.length : kept;
  while (parent.children.length > count) parent.lastElementChild.remove();
  parent.append(...nodes.slice(count));
}

new App().start();
