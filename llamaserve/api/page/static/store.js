// The chats in IndexedDB, one record each. Nothing here writes over a record that this tab hasn't seen.

import { isReadable, newId } from "./chat.js";

const NAME = "llamaserve";

export class Store {
  #records = new Map();
  #unsaved = new Set();
  #database = openDatabase();
  #otherTabs = new BroadcastChannel(NAME);
  #writes = Promise.resolve();
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    this.#otherTabs.onmessage = ({ data: id }) => this.#reread(id);
    addEventListener("beforeunload", (event) => this.#unsaved.size && event.preventDefault());
  }

  /** Every record, with those that this page can't read and those that the browser refused to keep. */
  get records() {
    return [...new Set([...this.#records.values(), ...this.#unsaved])];
  }

  get chats() {
    return this.records.filter(isReadable).sort((a, b) => b.updated - a.updated);
  }

  find(id) {
    return this.records.findLast((record) => record.id === id && isReadable(record));
  }

  async load() {
    const stored = await this.#transact("readonly", (chats) => chats.getAll());
    for (const record of stored) this.#records.set(record.id, record);
    this.#onChange();
  }

  /** Saves a chat. If another tab changed it meanwhile, this one takes a new id and both are kept. */
  save(chat) {
    chat.updated = Date.now();
    return this.#inTurn(async () => {
      try {
        await this.#write(chat);
        this.#unsaved.delete(chat);
      } catch (error) {
        this.#unsaved.add(chat);
        throw error;
      }
    });
  }

  /** Adds exported records. One that differs from the stored record of its id is added beside it. */
  add(records) {
    return this.#inTurn(async () => {
      const isFree = (id) => typeof id === "string" && !this.#records.has(id);
      const fresh = records
        .filter((record) => JSON.stringify(record) !== JSON.stringify(this.#records.get(record.id)))
        .map((record) => (isFree(record.id) ? record : { ...record, id: newId() }));
      await this.#transact("readwrite", (chats) => fresh.forEach((record) => chats.add(record)));
      fresh.forEach((record) => this.#publish(record.id, record));
      return fresh.length;
    });
  }

  remove(chat) {
    return this.#inTurn(async () => {
      this.#unsaved.delete(chat);
      await this.#transact("readwrite", (chats) => chats.delete(chat.id));
      this.#publish(chat.id, undefined);
    });
  }

  async #write(chat) {
    const identity = { id: chat.id, title: chat.title, revision: chat.revision + 1 };
    await this.#transact("readwrite", (chats) => {
      chats.get(chat.id).onsuccess = ({ target: { result: stored } }) => {
        if (stored && !(isReadable(stored) && stored.revision === chat.revision)) {
          this.#records.set(stored.id, stored);
          Object.assign(identity, { id: newId(), title: `${chat.title} (copy)` });
        }
        chats.put({ ...chat, ...identity });
      };
    });
    this.#publish(identity.id, Object.assign(chat, identity));
  }

  #publish(id, record) {
    this.#keep(id, record);
    this.#otherTabs.postMessage(id);
  }

  #keep(id, record) {
    if (record) this.#records.set(id, record);
    else this.#records.delete(id);
  }

  #reread(id) {
    return this.#inTurn(async () => this.#keep(id, await this.#transact("readonly", (chats) => chats.get(id))));
  }

  /** Runs one change after the other, so that each starts from the revision that the last one left. */
  #inTurn(change) {
    const done = this.#writes.then(change).finally(this.#onChange);
    this.#writes = done.catch(() => {});
    return done;
  }

  async #transact(mode, work) {
    const transaction = (await this.#database).transaction("chats", mode);
    const request = work(transaction.objectStore("chats"));
    return new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request?.result);
      transaction.onabort = () => reject(transaction.error);
    });
  }
}

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(NAME); // any version: each record carries its own
    request.onupgradeneeded = () => request.result.createObjectStore("chats", { keyPath: "id" });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
