// The attachments' text and pictures. They are kept apart, so that listing or saving a chat does not handle them.

import { newId } from "./chat.js";
import { Database } from "./database.js";

const VERSION = 1;

export class AttachmentStore {
  #database = new Database("llamaserve-attachments", "attachments");
  #used = new Map(); // all that this tab has read, from which a chat can be saved whole after the storage is cleared

  /** Returns the id. If the browser refuses the data now, saving its chat tries again and reports it. */
  async add(data) {
    const id = newId();
    this.#used.set(id, data);
    await this.keep([{ id }]).catch(console.warn);
    return id;
  }

  async get(id) {
    if (!this.#used.has(id)) {
      const record = await this.#database.transact("readonly", (store) => store.get(id)).catch(console.warn);
      if (record?.version === VERSION) this.#used.set(id, record.data);
    }
    return this.#used.get(id);
  }

  keep(attachments) {
    const known = attachments.filter(({ id }) => this.#used.has(id));
    return this.putMissing(known.map(({ id }) => [id, this.#used.get(id)]));
  }

  async putMissing(entries) {
    if (!entries.length) return;
    await this.#database.transact("readwrite", (store) => {
      for (const [id, data] of new Map(entries)) {
        store.getKey(id).onsuccess = ({ target }) => target.result ?? store.put({ version: VERSION, id, data });
      }
    });
  }

  async remove(ids) {
    if (!ids.length) return;
    for (const id of ids) this.#used.delete(id);
    await this.#database.transact("readwrite", (store) => ids.forEach((id) => store.delete(id)));
  }
}
