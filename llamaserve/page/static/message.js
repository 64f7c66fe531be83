// One turn on the screen. All of its text goes in as text, except for what markdown.js renders.

import { copy, element, fromTemplate, number } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { chipOf } from "./tray.js";

const ENDINGS = {
  end_token: "ended by the model",
  stop_string: "ended at a stop string",
  grammar: "ended by its grammar",
  max_tokens: "cut at the reply limit",
  context_full: "cut: the context is full",
  loop: "cut: it was repeating itself",
  stopped: "stopped by you",
  interrupted: "unfinished",
  error: "failed",
  edited: "edited by you",
  deleted: "deleted by you",
};

const views = new WeakMap();
const nearness = new IntersectionObserver(
  (entries) => entries.forEach(({ isIntersecting, target }) => isIntersecting && views.get(target).comeNear()),
  { root: document.getElementById("scroller"), rootMargin: "200% 0px" },
);

export class MessageView {
  node = fromTemplate("message");
  #message;
  #app;
  #markdown;
  #place = "";
  #failure = null;
  #isStreaming = false;

  /** `onAction` gets the name of a pressed button. */
  constructor(message, app, onAction) {
    this.#message = message;
    this.#app = app;
    this.#markdown = message.role === "assistant" ? new MarkdownView(this.#part(".content"), app.server) : null;
    this.node.className = message.role;
    this.node.ariaLabel = message.role === "user" ? "You" : "Assistant";
    this.node.onclick = ({ target }) => {
      if (target.name === "copy") copy(message.content, target);
      else if (target.matches(":is(footer, .versions, .remedies) button")) onAction(target.name);
    };
    this.update();
    views.set(this.node, this);
    nearness.observe(this.node);
  }

  get notes() {
    return this.#part(".notes");
  }

  /** Renders the Markdown and the attachments, which is put off until the message is nearly in view. */
  comeNear() {
    nearness.unobserve(this.node);
    this.#markdown?.start();
    const chips = (this.#message.attachments ?? []).map((file) => chipOf(file, this.#app.store.attachments));
    this.#part(".attachments").replaceChildren(...chips);
  }

  update() {
    const { content, reasoning = "", outcome } = this.#message;
    this.#isStreaming = false;
    if (this.#markdown) this.#markdown.replace(content);
    else this.#part(".content").textContent = content;
    this.#part(".reasoning").textContent = reasoning;
    this.#part("details").hidden = !reasoning;
    this.#part("[name=copy]").hidden = !content;
    this.#part("[name=continue]").hidden = !content && !reasoning;
    this.#part(".facts").textContent = outcome ? facts(outcome) : "";
    this.#drawNotes();
  }

  /** Says why a regeneration gave no new version, from its outcome. Null takes that away. */
  showFailure(outcome) {
    if (outcome === this.#failure) return;
    this.#failure = outcome;
    this.#drawNotes();
  }

  /** Adds streamed text. The thinking stays unfolded until the answer begins. */
  append(content, reasoning) {
    const details = this.#part("details");
    if (reasoning) this.#part(".reasoning").append(reasoning);
    if (reasoning && !this.#isStreaming) Object.assign(details, { hidden: false, open: true });
    if (reasoning) this.#isStreaming = true;
    if (content && content === this.#message.content) details.open = false;
    if (content) this.#markdown.append(content);
  }

  showPlace(index, count) {
    const place = `${index + 1} / ${count}`;
    if (place === this.#place) return;
    this.#part(".versions span").textContent = this.#place = place;
    this.#part(".versions").hidden = count === 1;
    this.#part("[name=previous]").ariaDisabled = index === 0;
    this.#part("[name=next]").ariaDisabled = index === count - 1;
  }

  /** Shows the named buttons, which lead on from a failure. */
  showRemedies(names) {
    if (!names.length && !this.#part(".remedies")) return;
    if (!this.#part(".remedies")) this.#part("footer").before(fromTemplate("remedies"));
    for (const button of this.#part(".remedies").children) button.hidden = !names.includes(button.name);
  }

  focus(name) {
    this.#part(`:is(footer, .versions) [name=${name}]`).focus({ preventScroll: name !== "edit" });
  }

  #drawNotes() {
    const failures = notes(this.#failure ?? {});
    failures[0]?.prepend("No new version was written. ");
    this.notes.replaceChildren(...notes(this.#message.outcome ?? {}), ...failures);
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}

function facts({ model, speed, tokens, context, cause }) {
  const rate = speed && `${number(speed)} tokens/s`;
  const used = tokens && `${number(tokens)}${context ? ` of ${number(context)}` : ""} tokens of context`;
  return [model, rate, used, ENDINGS[cause] ?? cause].filter(Boolean).join(" · ");
}

function notes({ warnings = [], error }) {
  const items = warnings.map((textContent) => element("li", { className: "warning", textContent }));
  return error ? [...items, element("li", { className: "error", textContent: error })] : items;
}
