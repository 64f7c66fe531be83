// One model in the library: what it is, its state, and the buttons that change that.

import { formatSize, fromTemplate } from "./dom.js";
import { drawAbout, drawDetails } from "./model-details.js";
import { isOnDisk, isWorking, showProgress } from "./models.js";

const STATES = { not_downloaded: "not downloaded", on_disk: "on disk" };
const LANES = 2;

// Describing a model may take the server seconds, and the browser's few connections are needed for more.
const lanes = Array.from({ length: LANES }, () => Promise.resolve());
function inLane(work) {
  const done = lanes.shift().then(work);
  lanes.push(done.catch(() => {}));
  return done;
}

export class ModelRow {
  node = fromTemplate("model-row");
  #name;
  #server;
  #hooks;
  #card = {};
  #unfinished = null; // a download that has begun and not ended, with its `source` and the `size` that it has left
  #details = null;
  #described = null; // the model's state when #details were last asked for
  #isInView = false;
  #wasPulled = false; // then it is described even if other rows have pushed it out of view, since Delete needs that
  #pull = null;
  #isShared = false; // the server has refused to delete it, since other entries use its files

  /** `hooks` has `refresh()`, `chat()`, and `checkRoom()`, which throws if no more downloads can start. */
  constructor(name, server, hooks) {
    this.#name = this.node.ariaLabel = this.#part("h3").textContent = name;
    this.#server = server;
    this.#hooks = hooks;
    // The second half of a double click would hit the button that has taken the first one's place.
    this.#part(".controls").onclick = ({ target, detail }) => target.name && detail < 2 && this.#act(target.name);
    new IntersectionObserver((entries) => {
      this.#isInView = entries.at(-1).isIntersecting;
      this.#describe();
    }).observe(this.node);
  }

  get isPulling() {
    return this.#pull !== null;
  }

  /** A repo has no `card` until its download has ended. */
  show(card = { state: "not_downloaded" }, unfinished = null) {
    this.#card = card;
    this.#unfinished = unfinished;
    this.#draw();
    this.#describe();
  }

  /** Has the details fetched again, since the free memory or the catalog may have changed. */
  forgetDetails() {
    this.#described = null;
  }

  /** The name by which the server knows the model. */
  get #source() {
    return this.#card.id ?? this.#unfinished?.source ?? this.#name;
  }

  async pull(source = this.#source) {
    this.#hooks.checkRoom();
    this.#wasPulled = true;
    const pull = (this.#pull = { aborter: new AbortController(), state: "downloading" });
    this.#draw();
    try {
      for await (const line of this.#server.stream("api/pull", { model: source }, pull.aborter.signal)) {
        const { error, status, completed, total } = JSON.parse(line);
        if (error) throw new Error(error);
        if (status === "success") return;
        Object.assign(pull, { state: status === "converting" ? status : "downloading", completed, total });
        this.#draw();
      }
      throw new Error("The server closed the connection before the download ended.");
    } finally {
      this.#pull = null;
    }
  }

  async #act(action) {
    const [server, model] = [this.#server, this.#source];
    const unload = () => server.post("api/generate", { model, keep_alive: 0 });
    const actions = {
      chat: this.#hooks.chat,
      download: () => this.pull(),
      resume: () => this.pull(),
      cancel: () => {
        this.#pull?.aborter.abort();
        return this.#card.id && unload(); // a chat, or another client, may be waiting for it too
      },
      load: () => server.post("api/generate", { model }),
      unload,
      delete: () => confirm(`Delete the downloaded files of ${this.#name}?`) && server.delete("api/delete", { model }),
      force: () =>
        confirm(`Delete the files of ${this.#name}, for the other entries that use them too?`) &&
        server.delete("api/delete", { model, force: true }),
    };
    this.#part(".error").textContent = "";
    this.#isShared = false;
    try {
      await actions[action]();
    } catch (error) {
      if (error.name !== "AbortError") this.#part(".error").textContent = error.message;
      this.#isShared = error.code === "model_in_use";
    }
    await this.#hooks.refresh();
  }

  #draw() {
    const { completed, total } = this.#pull ?? {};
    const now = this.#pull ? { state: this.#pull.state, progress: total ? completed / total : null } : this.#card;
    const { state, requests } = now;
    const bytes = total && state === "downloading" ? `, ${formatSize(completed)} of ${formatSize(total)}` : "";
    const isUnfinished = state === "not_downloaded" && this.#unfinished !== null;
    const label = isUnfinished ? `unfinished, ${formatSize(this.#unfinished.size)} so far` : (STATES[state] ?? state);
    this.#part(".state").textContent = label + showProgress(this.#part("progress"), now) + bytes;
    this.node.dataset.state = state;

    const { size, is_download: isDownload, abilities = [], facts = [], ...about } = this.#details ?? {};
    const bytesOnDisk = size ?? this.#card.meta?.size;
    const weight = bytesOnDisk && formatSize(bytesOnDisk) + (isOnDisk(this.#card) ? "" : " to download");
    drawAbout(this.node, { ...about, kind: this.#card.kind, facts: [weight, ...facts, abilities.join(", ")] });
    this.#showButtons({
      chat: isOnDisk(now) && (this.#card.kind ?? "chat") === "chat",
      download: state === "not_downloaded" && isDownload !== false && !isUnfinished,
      resume: isUnfinished,
      cancel: isWorking(now) && state !== "loading",
      load: state === "on_disk",
      unload: state === "loaded" || state === "loading",
      delete: isUnfinished || (isOnDisk(now) && isDownload && !requests),
      force: (isUnfinished || isOnDisk(now)) && this.#isShared,
    });
  }

  /** The keyboard's focus stays in the row when its button goes. */
  #showButtons(shown) {
    const focused = document.activeElement;
    const buttons = [...this.#part(".controls").children];
    for (const button of buttons) button.hidden = !shown[button.name];
    if (buttons.includes(focused) && focused.hidden) buttons.find((button) => !button.hidden)?.focus();
  }

  async #describe() {
    const { id, state, created, context_length: context } = this.#card;
    const described = JSON.stringify([state, created, context]);
    const isWanted = this.#isInView || this.#wasPulled;
    if (!id || !isWanted || described === this.#described || (this.#details && isWorking(this.#card))) return;
    this.#described = described;
    const details = await inLane(() => this.#server.get(`page/model?name=${encodeURIComponent(id)}`)).catch(asDetails);
    if (described !== this.#described) return;
    if (details.isOutage) this.#server.whenBack().then(() => this.forgetDetails());
    this.#details = details;
    drawDetails(this.#part("details"), details);
    this.#draw();
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}

/** Turns an error into a row's details. An outage or a lack of access gets no text: the dialog reports those. */
function asDetails({ message, status }) {
  return status && ![401, 403].includes(status) ? { fit: { level: "bad", text: message } } : { isOutage: !status };
}
