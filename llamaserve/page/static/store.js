// The chats in IndexedDB, one record each. Nothing here writes over a record that this tab hasn't seen.

import { AttachmentStore } from "./attachment-store.js";
import { clearBanner, showBanner } from "./banners.js";
import { attachmentsOf, newId, readChat } from "./chat.js";
import { Database } from "./database.js";
import { draftedAttachments } from "./draft.js";
import { newRecords } from "./exports.js";

const NAME = "llamaserve";

export class Store {
  attachments = new AttachmentStore();
  #chats = new Map();
  #unreadable = new Map();
  #unsaved = new Set();
  #database = new Database(NAME, "chats", () => this.load());
  #otherTabs = new BroadcastChannel(NAME);
  #writes = Promise.resolve();
  #onChange;
  #onDelete;

  /** `onDelete` gets the id of a chat that another tab has deleted. */
  constructor(onChange, onDelete) {
    this.#onChange = onChange;
    this.#onDelete = onDelete;
    // A message is the id of a chat that has changed, or null once attachments have been deleted.
    this.#otherTabs.onmessage = ({ data: id }) => {
      (id === null ? this.#keepDrafted() : this.#reread(id)).catch(console.warn);
    };
    addEventListener("beforeunload", (event) => this.#unsaved.size && event.preventDefault());
  }

  /** All chats, the latest first, including those that the browser refused to store. */
  get chats() {
    return [...new Set([...this.#chats.values(), ...this.#unsaved])].sort((a, b) => b.updated - a.updated);
  }

  get unreadable() {
    return [...this.#unreadable.values()];
  }

  find(id) {
    return [...this.#unsaved].find((chat) => chat.id === id) ?? this.#chats.get(id);
  }

  load() {
    return this.#inTurn(() => this.#readAll()).catch(() => {
      showBanner("storage", "This browser can't store chats. Export a chat to keep it.");
    });
  }

  /** Saves a chat. If another tab changed it meanwhile, this one takes a new id and both are kept. */
  save(chat) {
    return this.#inTurn(async () => {
      try {
        await this.attachments.keep(attachmentsOf(chat.messages)).finally(() => this.#write(chat));
        this.#settle(chat);
      } catch (error) {
        const cause = error?.name === "QuotaExceededError" ? "its storage is full" : "its storage failed";
        showBanner("storage", `The browser has not saved this chat: ${cause}. Export it before you close the tab.`);
        this.#unsaved.add(chat);
      }
    });
  }

  /** Adds what an export has and the store lacks, and tells how many chats that is. */
  import({ chats, attachments }) {
    return this.#inTurn(async () => {
      await this.#readAll();
      const fresh = newRecords(chats, new Map([...this.#chats, ...this.#unreadable]));
      await this.attachments.putMissing(attachments);
      await this.#database.transact("readwrite", (store) => fresh.forEach((record) => store.add(record)));
      fresh.forEach((record) => this.#publish(record.id, record));
      return fresh.length;
    });
  }

  async remove(chat) {
    await this.#inTurn(async () => {
      await this.#database.transact("readwrite", (store) => store.delete(chat.id));
      this.#publish(chat.id, undefined);
      this.#settle(chat);
    });
    await this.release(attachmentsOf(chat.messages));
    for (const refused of this.#unsaved) this.save(refused); // there may be room now
  }

  /** Deletes those of the attachments that no chat and no draft has. */
  release(attachments) {
    return this.#inTurn(async () => {
      const used = [...attachmentsOf(this.chats.flatMap((chat) => chat.messages)), ...draftedAttachments()];
      const unused = attachments.map(({ id }) => id).filter((id) => !used.some((file) => file.id === id));
      await this.attachments.remove(unused);
      if (unused.length) this.#otherTabs.postMessage(null);
    }).catch(console.warn);
  }

  /** Stores the drafts' attachments again, since the tab that deleted some can't see all that this one shows. */
  #keepDrafted() {
    return this.attachments.keep(draftedAttachments());
  }

  async #write(chat) {
    const identity = { id: chat.id, revision: chat.revision + 1 };
    await this.#database.transact("readwrite", (store) => {
      store.get(chat.id).onsuccess = ({ target: { result: stored } }) => {
        if (stored && readChat(stored)?.revision !== chat.revision) {
          this.#keep(stored.id, stored);
          Object.assign(identity, { id: newId(), title: `${chat.title} (copy)` });
        }
        store.put({ ...chat, ...identity });
      };
    });
    this.#publish(identity.id, Object.assign(chat, identity));
  }

  #settle(chat) {
    this.#unsaved.delete(chat);
    if (!this.#unsaved.size) clearBanner("storage");
  }

  #publish(id, record) {
    this.#keep(id, record);
    this.#otherTabs.postMessage(id);
  }

  #keep(id, record) {
    const chat = readChat(record);
    this.#chats.delete(id);
    this.#unreadable.delete(id);
    if (record) (chat ? this.#chats : this.#unreadable).set(id, chat ?? record);
  }

  async #readAll() {
    const stored = await this.#database.transact("readonly", (store) => store.getAll());
    const known = this.#chats;
    [this.#chats, this.#unreadable] = [new Map(), new Map()];
    for (const record of stored) {
      const own = known.get(record.id); // a reply may be growing in it
      this.#keep(record.id, own && own.revision === record.revision ? own : record);
    }
  }

  #reread(id) {
    return this.#inTurn(async () => {
      const record = await this.#database.transact("readonly", (store) => store.get(id));
      if (!record) this.#settle(this.find(id));
      this.#keep(id, record);
      if (!record) this.#onDelete(id);
    });
  }

  /** Runs one change after the other, so that each starts from the revision that the last one left. */
  #inTurn(change) {
    const done = this.#writes.then(change).finally(this.#onChange);
    this.#writes = done.catch(() => {});
    return done;
  }
}
