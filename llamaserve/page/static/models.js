// The model picker, with the state and the progress of the chosen model.

import { clearBanner, showBanner } from "./banners.js";
import { byId } from "./dom.js";

const POLL_MS = 500;
const OLD_MS = 3000;
const STATES = {
  not_downloaded: "downloads when first used",
  downloading: "downloading",
  converting: "converting",
  on_disk: "loads when first used",
  loading: "loading",
  loaded: "loaded",
};
const ON_DISK = ["on_disk", "loading", "loaded"];

export const isWorking = ({ state }) => ["downloading", "converting", "loading"].includes(state);
export const isOnDisk = ({ state }) => ON_DISK.includes(state);

export class ModelPicker {
  all = null; // every model's card, once the list has come
  thinks; // undefined until it is known
  #server;
  #onChange;
  #select = byId("model");
  #wanted = { name: "", isBinding: false };
  #drawn = {};
  #waiting = 0;
  #refreshed = -Infinity;
  #timer;

  /** `onChange` runs when the chosen model, or what is known of it, changes. */
  constructor(server, onPick, onChange) {
    this.#server = server;
    this.#onChange = onChange;
    this.#select.onchange = () => onPick(this.#select.value);
    server.addEventListener("back", () => this.refresh());
  }

  get name() {
    return this.card?.id ?? this.#wanted.name;
  }

  get card() {
    const { name, isBinding } = this.#wanted;
    const models = this.#chatModels;
    const named = models.find(({ id }) => id === name) ?? models.find(({ aliases }) => aliases?.includes(name));
    return named ?? (name && isBinding ? undefined : (models.find((model) => model.default) ?? models[0]));
  }

  get isOnDisk() {
    return isOnDisk(this.card ?? {});
  }

  get #chatModels() {
    return (this.all ?? []).filter((model) => (model.kind ?? "chat") === "chat");
  }

  get #problem() {
    if (!this.all || this.card) return "";
    if (!this.#chatModels.length) return "This server has no chat model. Add one under Models.";
    return `This chat's model, ${this.name}, is no longer on the server. Choose another to go on.`;
  }

  /** Throws if there is no model to ask. */
  check() {
    if (this.#problem) throw new Error(this.#problem);
  }

  contextOf(name) {
    return this.all?.find((model) => model.id === name)?.context_length;
  }

  /** If the server has no such model, the default is chosen, unless the name `isBinding`. */
  show(name, isBinding) {
    this.#wanted = { name, isBinding };
    this.#draw();
  }

  /** Fetches the model list. It never throws, since the server's banner tells of an outage. */
  async refresh() {
    this.#refreshed = performance.now();
    const asked = this.#refreshed;
    const list = await this.#server.get("v1/models").catch(console.warn);
    if (!list || (this.all && asked !== this.#refreshed)) return;
    this.all = list.data;
    this.#draw();
    clearTimeout(this.#timer);
    const changing = isWorking(this.card ?? {}) || (this.#waiting && this.card?.state !== "loaded");
    if (changing) this.#timer = setTimeout(() => this.refresh(), POLL_MS);
  }

  async refreshIfOld() {
    if (this.all && performance.now() - this.#refreshed > OLD_MS) await this.refresh();
  }

  /** Shows the model's download and load while a reply waits for it. */
  async watch(reply) {
    this.#waiting += 1;
    this.refresh();
    await reply;
    this.#waiting -= 1;
    await this.refresh();
  }

  #draw() {
    const { card = {}, name } = this;
    const problem = this.#problem;
    const options = this.#chatModels.map(({ id }) => [id, id]);
    if (problem && name) options.unshift([`${name} (gone)`, name]);
    const identity = JSON.stringify([name, this.isOnDisk, card.created, card.architecture, card.context_length]);
    const [before, now] = [this.#drawn, { options: JSON.stringify(options), problem, identity }];
    this.#drawn = now;

    if (now.options !== before.options) this.#select.replaceChildren(...options.map((each) => new Option(...each)));
    if (this.#select.value !== name) this.#select.value = name;
    showState(card);
    if (!problem) clearBanner("model");
    else if (problem !== before.problem) showBanner("model", problem);
    if (identity !== before.identity) this.#learn(identity);
  }

  async #learn(identity) {
    this.thinks = undefined;
    this.#onChange();
    if (!this.isOnDisk) return;
    const shown = await this.#server.post("api/show", { model: this.name }).catch(console.warn);
    if (identity !== this.#drawn.identity) return;
    if (!shown) {
      this.#drawn.identity = null; // so that the next drawing asks again
      return;
    }
    this.thinks = shown.capabilities.includes("thinking");
    this.#onChange();
  }
}

function showState(card) {
  const percent = showProgress(byId("model-progress"), card);
  byId("model-state").textContent = (STATES[card.state] ?? "") + percent;
}

/** Sets the bar, and returns the percentage to put after the state. */
export function showProgress(bar, { state, progress }) {
  const measured = isWorking({ state }) && typeof progress === "number";
  bar.hidden = !isWorking({ state });
  if (measured) bar.value = progress;
  else bar.removeAttribute("value");
  return measured ? ` ${Math.floor(progress * 100)}%` : "";
}
