// The library's part that finds a model: our picks for this machine, or the Hub's repos that match some words.

import { byId, formatSize, fromTemplate, number } from "./dom.js";
import { drawAbout } from "./model-details.js";

const ESTIMATES = "Context, fit and speed are estimates, for the memory that is free now.";

export class ModelSearch {
  #root = byId("model-search");
  #server;
  #hooks;
  #shown = []; // each found model with its node
  #asked = 0;

  /** `hooks` has `download(name, source)`, and `stateOf(name)`, which is "" for a model that can be downloaded. */
  constructor(server, hooks) {
    this.#server = server;
    this.#hooks = hooks;
    this.#root.ontoggle = () => this.search();
    this.#part("form").onsubmit = (event) => {
      event.preventDefault();
      this.search();
    };
  }

  /** Opens the part, which has it search. If it is open already, it searches again. */
  open() {
    if (this.#root.open) this.search();
    this.#root.open = true;
  }

  async search() {
    if (!this.#root.open) return;
    const asked = ++this.#asked;
    const words = this.#part("input").value.trim();
    this.#show([], "", words ? "Searching the Hub…" : "Looking at this machine…");
    const path = `page/search?words=${encodeURIComponent(words)}`;
    const result = await this.#server.get(path).catch((error) => ({ error }));
    if (asked !== this.#asked) return;
    if (result.error) return this.#show([], result.error.message, "");
    const { picks, matches, problem, has_more: hasMore } = result;
    const outcome = matches.length ? "Some repos are missing below." : "These are our picks instead.";
    const more = hasMore ? " These are the most downloaded of the matches; add a word to find others." : "";
    const none = `No GGUF repo on the Hub matches “${result.words}”. Try fewer words.`;
    const found = [...picks, ...matches];
    this.#show(found, problem ? `${problem} ${outcome}` : "", found.length ? ESTIMATES + more : none);
  }

  /** Offers each found model for download, unless it is on disk or on its way. */
  draw() {
    for (const { model, node } of this.#shown) {
      const state = this.#hooks.stateOf(model.name);
      const rank = model.purpose ? `for ${model.purpose}` : `${number(model.downloads)} downloads a month`;
      node.querySelector(".state").textContent = [rank, state].filter(Boolean).join(" · ");
      node.querySelector("button").hidden = Boolean(state);
    }
  }

  #show(models, warning, hint) {
    this.#shown = models.map((model) => ({ model, node: this.#nodeOf(model) }));
    this.#part("ul").replaceChildren(...this.#shown.map(({ node }) => node));
    this.#part(":scope > .warning").textContent = warning;
    this.#part(":scope > .hint").textContent = hint;
    this.draw();
  }

  #nodeOf({ name, hf, purpose, description, kind, download_bytes: size, estimate, notes, sees_pictures: sees }) {
    const node = fromTemplate("found-model");
    node.ariaLabel = `${purpose ? `For ${purpose}` : "Found"}: ${name}`;
    node.querySelector("h3").textContent = name;
    const facts = [`${formatSize(size)} to download`, name !== hf && hf, sees && "sees pictures"];
    drawAbout(node, { description, facts, kind, notes, fit: estimate.fit, speed: estimate.tokens_per_second });
    node.querySelector("button").onclick = ({ detail }) => {
      if (detail > 1) return;
      const problem = node.querySelector(".error");
      problem.textContent = "";
      this.#hooks.download(name, `hf.co/${hf}`).catch((error) => (problem.textContent = error.message));
    };
    return node;
  }

  #part(selector) {
    return this.#root.querySelector(selector);
  }
}
