// The model picker, with the state and the progress of the chosen model.

import { byId } from "./dom.js";

const POLL_MS = 500;
const STATES = {
  not_downloaded: "downloads when first used",
  downloading: "downloading",
  converting: "converting",
  on_disk: "loads when first used",
  loading: "loading",
  loaded: "loaded",
};
const WORKING = ["downloading", "converting", "loading"];

export class ModelPicker {
  #server;
  #select = byId("model");
  #models = [];
  #wanted = "";
  #waiting = 0;
  #timer;

  constructor(server, onPick) {
    this.#server = server;
    this.#select.onchange = () => {
      this.show(this.#select.value);
      onPick(this.name);
    };
  }

  get name() {
    return this.#select.value || this.#wanted; // the list may not have come yet
  }

  contextOf(name) {
    return this.#models.find((model) => model.id === name)?.context_length;
  }

  /** Chooses the named model, or the default one if the server has none of that name. */
  show(name) {
    this.#wanted = name;
    const models = this.#models;
    const chosen = models.find((model) => model.id === name) ?? models.find((model) => model.default) ?? models[0];
    this.#select.value = chosen?.id ?? "";
    showState(chosen ?? {});

    const changing = WORKING.includes(chosen?.state) || (this.#waiting && chosen?.state !== "loaded");
    clearTimeout(this.#timer);
    if (changing) this.#timer = setTimeout(() => this.follow(), POLL_MS);
  }

  async refresh() {
    this.#models = (await this.#server.models()).filter((model) => (model.kind ?? "chat") === "chat");
    const names = this.#models.map((model) => model.id);
    const unchanged = names.join("\n") === Array.from(this.#select.options, (option) => option.value).join("\n");
    if (!unchanged) this.#select.replaceChildren(...names.map((name) => new Option(name, name)));
    this.show(this.#wanted);
  }

  /** A refresh that nobody waits for. If the server is gone, the next reply says so. */
  follow() {
    return this.refresh().catch(console.warn);
  }

  /** Shows the model's download and load while a reply waits for it. */
  async watch(reply) {
    this.#waiting += 1;
    this.follow();
    await reply;
    this.#waiting -= 1;
    await this.follow();
  }
}

function showState({ state, progress }) {
  const bar = byId("model-progress");
  const measured = WORKING.includes(state) && typeof progress === "number";
  byId("model-state").textContent = (STATES[state] ?? "") + (measured ? ` ${Math.floor(progress * 100)}%` : "");
  bar.hidden = !WORKING.includes(state);
  if (measured) bar.value = progress;
  else bar.removeAttribute("value");
}
