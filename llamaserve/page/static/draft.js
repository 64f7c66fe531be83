// What has been typed in a chat and not sent. Web Storage writes at once, so a reload never comes too soon.

import { forget, recall, rememberTwice } from "./preferences.js";

const VERSION = 1;
const unsaved = new Set();
addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());

export class Draft {
  message = { content: "", attachments: [] };
  edits = {}; // the open edits, each shaped as `message`, by the id of the message that it started from
  settings = null; // of a new chat, which has no record yet
  hasOwnSettings = false; // they were chosen, where others came from the chat before
  openSettings = null; // the fields of the settings dialog, while it is open
  #name;
  #stored;

  constructor(chatId = "new") {
    this.#name = `draft.${chatId}`;
    this.#stored = recall(this.#name);
    const { version, ...fields } = parse(this.#stored);
    if (version === VERSION) Object.assign(this, fields);
  }

  get attachments() {
    return [this.message, ...Object.values(this.edits)].flatMap((typed) => typed.attachments);
  }

  /** A chat gets an id with its first message, and another if it becomes a copy. */
  save(chatId = "new") {
    if (this.#name !== `draft.${chatId}`) this.discard();
    this.#name = `draft.${chatId}`;
    const isUsed = this.message.content || this.attachments.length || Object.keys(this.edits).length;
    const text = isUsed || this.settings || this.openSettings ? JSON.stringify({ version: VERSION, ...this }) : "";
    if (text === this.#stored) return; // another tab may have stored its own since
    if (!text) return this.discard();
    this.#stored = text;
    if (rememberTwice(this.#name, text)) unsaved.delete(this);
    else unsaved.add(this);
  }

  discard() {
    forget(this.#name);
    this.#stored = "";
    unsaved.delete(this);
  }
}

function parse(text) {
  try {
    return JSON.parse(text) ?? {};
  } catch {
    return {};
  }
}
