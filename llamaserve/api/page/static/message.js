// One turn on the screen. All of its text goes in as text, except for what markdown.js renders.

import { copy, element, fromTemplate, onEnter } from "./dom.js";
import { MarkdownView } from "./markdown.js";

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
};

export class MessageView {
  node = fromTemplate("message");
  #message;
  #markdown;

  /** `actions` has `edit(text)`, `regenerate()` and `continue()`. */
  constructor(message, server, actions) {
    this.#message = message;
    this.#markdown = message.role === "assistant" ? new MarkdownView(this.#part(".content"), server) : null;
    this.node.className = message.role;
    this.node.ariaLabel = message.role === "user" ? "You" : "Assistant";

    this.#part("[name=copy]").onclick = ({ target }) => copy(message.content, target);
    this.#part("[name=edit]").onclick = () => this.#openEditor(actions.edit);
    this.#part("[name=regenerate]").onclick = actions.regenerate;
    this.#part("[name=continue]").onclick = actions.continue;
    onEnter(this.#part("textarea"), () => this.#part("form").requestSubmit());
    this.update();
  }

  update() {
    const { content, reasoning = "", outcome } = this.#message;
    if (this.#markdown) this.#markdown.replace(content);
    else this.#part(".content").textContent = content;
    this.#part(".reasoning").textContent = reasoning;
    this.#part("details").hidden = !reasoning;
    this.#part("[name=continue]").hidden = !content;
    this.#part(".facts").textContent = outcome ? facts(outcome) : "";
    this.#part(".notes").replaceChildren(...notes(outcome ?? {}));
  }

  append(content, reasoning) {
    if (content) this.#markdown.append(content);
    if (!reasoning) return;
    this.#part(".reasoning").append(reasoning);
    this.#part("details").hidden = false;
  }

  #openEditor(save) {
    const [form, field] = [this.#part("form"), this.#part("textarea")];
    form.onreset = () => {
      form.hidden = true;
      this.#part("[name=edit]").focus();
    };
    form.onkeydown = ({ key }) => {
      if (key === "Escape") form.reset();
    };
    form.onsubmit = (event) => {
      const text = field.value;
      event.preventDefault();
      form.reset();
      save(text);
    };
    form.hidden = false;
    field.value = this.#message.content;
    field.focus();
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}

function facts({ model, speed, tokens, context, cause }) {
  const number = (value) => Number(value).toLocaleString(undefined, { maximumFractionDigits: value < 100 ? 1 : 0 });
  const rate = speed && `${number(speed)} tokens/s`;
  const used = tokens && `${number(tokens)}${context ? ` of ${number(context)}` : ""} tokens of context`;
  return [model, rate, used, ENDINGS[cause] ?? cause].filter(Boolean).join(" · ");
}

function notes({ warnings = [], error }) {
  const items = warnings.map((textContent) => element("li", { className: "warning", textContent }));
  return error ? [...items, element("li", { className: "error", textContent: error })] : items;
}
