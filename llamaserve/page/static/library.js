// The dialog that lists every model, finds or adds another, and names the engine.

import { byId, element, formatSize, showOnly, sleep } from "./dom.js";
import { ModelRow } from "./model-row.js";
import { ModelSearch } from "./model-search.js";
import { isOnDisk, isWorking } from "./models.js";

const POLL_MS = 1000;
const MOST_DOWNLOADS = 3; // each holds one of the six connections that a browser gives a server
const UNREACHABLE = "The server can't be reached, so this list may be old.";
const NO_KEY = "This server needs its API key to show its models. Open Models again to enter it.";

export class Library {
  #app;
  #dialog = byId("library");
  #rows = new Map();
  #search;
  #unfinished = []; // the downloads that have begun and not ended
  #opened = 0;

  constructor(app) {
    this.#app = app;
    this.#search = new ModelSearch(app.server, {
      download: (name, source) => this.#download(name, source),
      stateOf: (name) => this.#stateOf(name),
    });
    byId("open-library").onclick = () => this.#open();
    byId("add-model").onsubmit = (event) => {
      event.preventDefault();
      this.#add(event.target.repo);
    };
    // The server stops a download when its caller leaves.
    addEventListener("beforeunload", (event) => this.#downloads && event.preventDefault());
  }

  get #downloads() {
    return [...this.#rows.values()].filter((row) => row.isPulling).length;
  }

  async #open() {
    const opened = ++this.#opened;
    this.#dialog.showModal();
    for (const row of this.#rows.values()) row.forgetDetails();
    this.#draw();
    // This goes first, so that nothing else is asked of a server whose key the user has not given.
    if (!(await this.#refresh())) return;
    this.#showEngine();
    if (this.#app.models.all?.some(isOnDisk)) this.#search.search();
    else this.#search.open();
    do await sleep(POLL_MS);
    while (this.#dialog.open && opened === this.#opened && (await this.#refresh()));
  }

  /** Fetches the models and draws them. Returns false if the server wants its key, which no other try will change. */
  async #refresh() {
    const { data, error } = await this.#app.server.get("page/unfinished").catch((error) => ({ error }));
    const needsKey = error?.status === 401;
    byId("library-outage").textContent = needsKey ? NO_KEY : error && !error.status ? UNREACHABLE : "";
    if (needsKey) return false;
    await this.#app.models.refresh();
    this.#unfinished = data ?? this.#unfinished;
    this.#draw();
    return true;
  }

  #draw() {
    const cards = new Map((this.#app.models.all ?? []).map((card) => [card.id, card]));
    const unfinished = new Map(this.#unfinished.map((download) => [download.name, download]));
    const names = new Set([...cards.keys(), ...unfinished.keys()]);
    for (const name of names) this.#rowOf(name).show(cards.get(name), unfinished.get(name));
    for (const [name, row] of this.#rows) if (!names.has(name) && !row.isPulling) this.#rows.delete(name);
    showOnly(byId("models"), Array.from(this.#rows.values(), (row) => row.node));
    this.#search.draw();
  }

  #stateOf(name) {
    const card = this.#app.models.all?.find(({ id }) => id === name) ?? {};
    if (isOnDisk(card)) return "on disk";
    return isWorking(card) || this.#rows.get(name)?.isPulling ? "downloading" : "";
  }

  #rowOf(name) {
    const hooks = {
      refresh: () => this.#refresh(),
      checkRoom: () => {
        if (this.#downloads >= MOST_DOWNLOADS) throw new Error("Wait for one of the running downloads to end.");
      },
      chat: () => {
        this.#dialog.close();
        this.#app.chatWith(name);
      },
    };
    if (!this.#rows.has(name)) this.#rows.set(name, new ModelRow(name, this.#app.server, hooks));
    return this.#rows.get(name);
  }

  /** Pulls the repo typed in `field`. */
  async #add(field) {
    const [typed, problem] = [field.value.trim(), byId("add-problem")];
    problem.textContent = "";
    try {
      const { name, source } = await this.#app.server.get(`page/repo?address=${encodeURIComponent(typed)}`);
      if ((await this.#download(name, source)) && field.value.trim() === typed) field.value = "";
    } catch (error) {
      problem.textContent = error.message;
    }
  }

  /** Pulls a model, which has a row from the start. Returns false if the user cancels. */
  async #download(name, source) {
    const row = this.#rowOf(name);
    try {
      const pulled = row.isPulling || row.pull(source);
      this.#draw();
      row.node.scrollIntoView({ block: "nearest" });
      await pulled;
      return true;
    } catch (error) {
      if (error.name === "AbortError") return false;
      throw error;
    } finally {
      await this.#refresh();
    }
  }

  async #showEngine() {
    const line = (textContent, className = "hint") => element("p", { textContent, className });
    try {
      const { engine, devices, ram, warning } = await this.#app.server.get("page/machine");
      const memory = ({ name, free, total }) => `${name}: ${formatSize(free)} free of ${formatSize(total)}`;
      const lines = [`Engine: ${engine}`, [...devices, ram].map(memory).join(" · ")].map((text) => line(text));
      byId("engine").replaceChildren(...lines, ...(warning ? [line(warning, "warning")] : []));
      this.#dialog.classList.remove("read-only");
    } catch (error) {
      byId("engine").replaceChildren(line(error.message, "warning"));
      this.#dialog.classList.toggle("read-only", error.status === 403);
    }
  }
}
