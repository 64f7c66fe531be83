// The list of chats, with search, export, import and the theme.

import { showNews } from "./banners.js";
import { ask, byId, debounced, download, element, fromTemplate, readFile, showOnly } from "./dom.js";
import { setDrawer } from "./drawer.js";
import { fromExport, toExport } from "./exports.js";
import { recall, remember } from "./preferences.js";
import { search } from "./search.js";
import { titleOf } from "./titles.js";

const SEARCH_PAUSE_MS = 150;

export const addressOf = (chat) => `#${encodeURIComponent(chat.id.toWellFormed())}`;

export class Sidebar {
  #app;
  #rows = new Map(); // by all that each shows, so that a row which stays keeps the keyboard's focus

  constructor(app) {
    this.#app = app;
    byId("export-all").onclick = async () => download("llamaserve-chats.json", await toExport(app.store));
    byId("import").onclick = () => byId("import-file").click();
    byId("import-file").onchange = ({ target }) => this.#import(target.files[0]).then(() => (target.value = ""));
    byId("search").oninput = debounced(() => this.draw(), SEARCH_PAUSE_MS);
    byId("search").onkeydown = (event) => this.#leaveSearch(event);
    byId("chats").onkeydown = moveFocus;
    byId("theme").onchange = ({ target }) => useTheme(target.value);
    useTheme(recall("theme"));
  }

  draw() {
    const { store, current } = this.#app;
    const results = search(store.chats, byId("search").value);
    const rows = results.map((result) => {
      const key = JSON.stringify([result.chat.id, result.chat.title, result.hit, result.hiddenHit]);
      return [key, this.#rows.get(key) ?? this.#row(result)];
    });
    this.#rows = new Map(rows);
    showOnly(byId("chats"), [...this.#rows.values()]);

    // The list is one stop for the Tab key, and the arrows move inside it.
    const open = results.findIndex(({ chat }) => chat.id === current.chat.id);
    rows.forEach(([, row], index) => mark(row, index === open, index === Math.max(open, 0)));
    byId("no-results").hidden = results.length > 0 || !byId("search").value.trim();
    const unreadable = store.unreadable.length;
    byId("unreadable").hidden = !unreadable;
    byId("unreadable").textContent =
      `Chats in a format that this page can't read: ${unreadable}. They are kept, and exported with the rest.`;
  }

  #row({ chat, hit, hiddenHit }) {
    const row = fromTemplate("chat-row");
    const [[link, rename, remove], title] = [row.children, titleOf(chat)];
    Object.assign(link, { href: addressOf(chat), textContent: title, title });
    if (hit ?? hiddenHit) {
      const [before, word, after] = (hit ?? hiddenHit).snippet;
      link.append(element("small", { className: hit ? "" : "elsewhere" }));
      link.lastChild.append(before, element("mark", { textContent: word }), after);
    }
    const { id } = chat; // which changes if the chat becomes a copy
    link.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      setDrawer(false);
      this.#app.visit(id, hit, hiddenHit);
    };
    Object.assign(rename, { ariaLabel: `Rename ${title}`, onclick: () => this.#rename(id) });
    remove.ariaLabel = `Delete ${title}`;
    remove.onclick = () => confirm(`Delete "${title}"?`) && this.#app.delete(id);
    return row;
  }

  /** Enter opens the first result, and the down arrow goes to it. */
  #leaveSearch(event) {
    if (!["Enter", "ArrowDown"].includes(event.key) || event.isComposing) return;
    event.preventDefault();
    this.draw(); // the last letters may not have been searched for yet
    const first = byId("chats").querySelector("a");
    first?.focus();
    if (event.key === "Enter") first?.click();
  }

  async #rename(id) {
    const field = byId("rename").querySelector("input");
    field.value = this.#app.store.find(id).title;
    const isSaved = ask(byId("rename"));
    field.select();
    if (await isSaved) this.#app.rename(id, field.value);
  }

  async #import(file) {
    setDrawer(false);
    try {
      const exported = fromExport(await readFile(file));
      const added = await this.#app.store.import(exported);
      const known = exported.chats.length - added;
      showNews("import", `Chats imported: ${added}.${known ? ` Already here: ${known}.` : ""}`);
    } catch (error) {
      const cause = error?.name === "QuotaExceededError" ? "The browser's storage is full." : error?.message;
      showNews("import", `Nothing was imported from ${file.name}. ${cause || "The browser's storage failed."}`);
    }
  }
}

function mark({ children: [link, ...buttons] }, isOpen, isTabStop) {
  if (isOpen !== (link.ariaCurrent === "page")) link.ariaCurrent = isOpen ? "page" : null;
  if (isTabStop !== (link.tabIndex === 0)) for (const each of [link, ...buttons]) each.tabIndex = isTabStop ? 0 : -1;
}

function moveFocus(event) {
  const row = event.target.closest("li");
  const targets = {
    ArrowDown: row?.nextElementSibling?.firstElementChild,
    ArrowUp: row?.previousElementSibling?.firstElementChild ?? byId("search"),
    ArrowLeft: event.target.previousElementSibling,
    ArrowRight: event.target.nextElementSibling,
  };
  if (!targets[event.key] || event.altKey) return;
  event.preventDefault();
  targets[event.key].focus();
}

function useTheme(theme) {
  byId("theme").value = document.documentElement.dataset.theme = theme;
  remember("theme", theme);
}
