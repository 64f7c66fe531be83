// The list of chats, with export, import and the theme.

import { fromExport, toExport } from "./chat.js";
import { byId, download, fromTemplate, showBanner } from "./dom.js";
import { recall, remember } from "./preferences.js";

export class Sidebar {
  #store;
  #onDelete;
  #drawn = "";

  constructor(store, onDelete) {
    this.#store = store;
    this.#onDelete = onDelete;
    byId("export-all").onclick = () => download("llamaserve-chats.json", toExport(store.records));
    byId("import").onclick = () => byId("import-file").click();
    byId("import-file").onchange = ({ target }) => this.#import(target.files[0]).then(() => (target.value = ""));
    byId("sidebar").onclick = ({ target }) => {
      if (target.matches("a, #new-chat")) byId("sidebar").togglePopover(false);
    };
    byId("theme").onchange = ({ target }) => useTheme(target.value);
    useTheme(recall("theme"));
  }

  draw(current) {
    const { chats, records } = this.#store;
    const unreadable = records.length - chats.length;
    byId("unreadable").hidden = !unreadable;
    byId("unreadable").textContent =
      `Chats in a format that this page can't read: ${unreadable}. They are kept, and exported with the rest.`;

    // A reply saves its chat every few seconds, and new rows would take the keyboard's focus each time.
    const drawing = JSON.stringify([current.id, chats.map((chat) => [chat.id, chat.title])]);
    if (drawing !== this.#drawn) byId("chats").replaceChildren(...chats.map((chat) => this.#row(chat, current)));
    this.#drawn = drawing;
  }

  #row({ id, title }, current) {
    const row = fromTemplate("chat-row");
    const [link, button] = row.children;
    Object.assign(link, { href: `#${encodeURIComponent(id)}`, textContent: title, title });
    link.ariaCurrent = id === current.id ? "page" : null;
    button.ariaLabel = `Delete ${title}`;
    button.onclick = () => confirm(`Delete "${title}"?`) && this.#onDelete(id);
    return row;
  }

  async #import(file) {
    try {
      showBanner(`Chats imported: ${await this.#store.add(fromExport(await file.text()))}.`);
    } catch (error) {
      showBanner(`Nothing was imported from ${file.name}. ${error.message || error.name}`);
    }
  }
}

function useTheme(theme) {
  byId("theme").value = document.documentElement.dataset.theme = theme;
  remember("theme", theme);
}
