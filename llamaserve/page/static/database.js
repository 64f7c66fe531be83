// One object store in IndexedDB, which is opened again after the site's data has been cleared.

export class Database {
  #name;
  #store;
  #onCleared;
  #connection = null;

  constructor(name, store, onCleared = () => {}) {
    this.#name = name;
    this.#store = store;
    this.#onCleared = onCleared;
  }

  /** Resolves, once the transaction is complete, to the result of the request that `work` returns. */
  async transact(mode, work) {
    const transaction = await this.#begin(mode).catch(() => {
      this.#connection = null; // it may have closed a moment before its event comes
      return this.#begin(mode);
    });
    const request = work(transaction.objectStore(this.#store));
    return new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request?.result);
      transaction.onabort = () => reject(transaction.error);
    });
  }

  async #begin(mode) {
    return (await (this.#connection ??= this.#open())).transaction(this.#store, mode);
  }

  #open() {
    return new Promise((resolve, reject) => {
      // Any version: each record carries its own, and an upgrade would wait for every older tab to close.
      const request = indexedDB.open(this.#name);
      request.onupgradeneeded = () => request.result.createObjectStore(this.#store, { keyPath: "id" });
      request.onerror = () => reject(request.error);
      request.onsuccess = () => {
        const connection = request.result;
        connection.onclose = connection.onversionchange = () => {
          connection.close();
          this.#connection = null;
          this.#onCleared();
        };
        resolve(connection);
      };
    });
  }
}
