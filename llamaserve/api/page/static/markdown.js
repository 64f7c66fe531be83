// Shows text as the server renders it. Text that isn't rendered yet is shown as it is.
//
// While a reply grows, only its last block is sent again, and only once it has grown by a share of its length.
// So the server's work stays in proportion to the reply, even when that is one long block of code.

import { copy, element } from "./dom.js";

const PAUSE_MS = 200;
const GROWTH = 1 / 16;
const HOLDS_TEXT = "p, ul, ol, li, blockquote, h1, h2, h3, h4, h5, h6, .code, pre, pre > code";

// The page's only way from a string to HTML. The content security policy forbids any other.
const unchanged = { createHTML: (html) => html };
const serverHtml = globalThis.trustedTypes?.createPolicy("rendered-markdown", unchanged) ?? unchanged;

export class MarkdownView {
  #root;
  #server;
  #text = "";
  #settled = 0; // the text before this offset is rendered for good
  #rendered = 0; // the text from there to this offset is shown by #openNodes, and the rest by #unrendered
  #openNodes = [];
  #unrendered = element("span", { className: "unrendered" });
  #replaced = false;
  #busy = false;

  constructor(root, server) {
    this.#root = root;
    this.#server = server;
  }

  append(text) {
    this.#text += text;
    this.#showUnrendered(text);
    this.#catchUp();
  }

  /** Renders a whole text at once, which also joins what pieces leave apart, such as a link and its target. */
  replace(text) {
    this.#text = text;
    this.#replaced = true;
    if (!this.#root.textContent) this.#showUnrendered(text);
    this.#catchUp();
  }

  async #catchUp() {
    if (this.#busy) return;
    this.#busy = true;
    while (this.#replaced || this.#text.length - this.#rendered > (this.#rendered - this.#settled) * GROWTH) {
      await this.#render();
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
    this.#busy = false;
  }

  async #render() {
    const [whole, end] = [this.#replaced, this.#text.length];
    this.#replaced = false;
    const source = this.#text.slice(whole ? 0 : this.#settled);
    const blocks = await this.#server.render(source).then(toBlocks, () => toPlainBlock(source));
    if (this.#replaced) return;

    if (whole) this.#root.replaceChildren();
    for (const node of [this.#unrendered, ...this.#openNodes]) node.remove();
    this.#root.append(...blocks.settled, ...blocks.open);
    this.#openNodes = blocks.open;
    this.#settled = end - blocks.openLength;
    this.#rendered = end;
    this.#unrendered.replaceChildren();
    this.#showUnrendered(this.#text.slice(end));
  }

  #showUnrendered(text) {
    if (!text) return;
    if (!this.#unrendered.parentNode) lastTextBlock(this.#root).append(this.#unrendered);
    this.#unrendered.append(text);
  }
}

function toBlocks({ settled, open, open_text }) {
  return { settled: parse(settled), open: parse(open), openLength: open_text.length };
}

function toPlainBlock(text) {
  return { settled: [], open: [element("p", { className: "unrendered", textContent: text })], openLength: text.length };
}

function parse(html) {
  const { content } = element("template", { innerHTML: serverHtml.createHTML(html) });
  for (const pre of content.querySelectorAll("pre")) {
    const button = element("button", { textContent: "Copy", onclick: () => copy(pre.textContent, button) });
    const frame = element("div", { className: "code" });
    pre.replaceWith(frame);
    frame.append(button, pre);
  }
  return [...content.children];
}

function lastTextBlock(node) {
  return node.lastElementChild?.matches(HOLDS_TEXT) ? lastTextBlock(node.lastElementChild) : node;
}
