// The dialog that lists every model, adds one from Hugging Face, and names the engine.

import { byId, element, formatSize, showOnly, sleep } from "./dom.js";
import { ModelRow } from "./model-row.js";

const POLL_MS = 1000;
const MOST_DOWNLOADS = 3; // each holds one of the six connections that a browser gives a server

export class Library {
  #app;
  #dialog = byId("library");
  #rows = new Map();
  #opened = 0;

  constructor(app) {
    this.#app = app;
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
    this.#showEngine();
    this.#draw();
    while (this.#dialog.open && opened === this.#opened) {
      await this.#refresh();
      await sleep(POLL_MS);
    }
  }

  async #refresh() {
    await this.#app.models.refresh();
    this.#draw();
  }

  #draw() {
    const cards = new Map((this.#app.models.all ?? []).map((card) => [card.id, card]));
    for (const [name, card] of cards) this.#rowOf(name).show(card);
    for (const [name, row] of this.#rows) if (!cards.has(name) && !row.isPulling) this.#rows.delete(name);
    showOnly(byId("models"), Array.from(this.#rows.values(), (row) => row.node));
    byId("library-outage").hidden = !this.#app.server.isAway;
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

  /** Pulls the repo typed in `field`. It has a row of its own until the download ends and the server lists it. */
  async #add(field) {
    const [typed, problem] = [field.value.trim(), byId("add-problem")];
    problem.textContent = "";
    try {
      const { name, source } = await this.#app.server.get(`page/repo?address=${encodeURIComponent(typed)}`);
      const row = this.#rowOf(name);
      const pulled = row.isPulling || row.pull(source);
      this.#draw();
      row.node.scrollIntoView({ block: "nearest" });
      await pulled;
      if (field.value.trim() === typed) field.value = "";
    } catch (error) {
      if (error.name !== "AbortError") problem.textContent = error.message;
    }
    await this.#refresh();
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
