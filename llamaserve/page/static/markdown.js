// Shows text as the server renders it. Text that isn't rendered yet is shown as it is.
//
// While a reply grows, only its last block is sent again, and only once it has grown by a share of its length.
// So the server's work stays in proportion to the reply, even when that is one long block of code.

import { copy, element, fromTemplate, sleep } from "./dom.js";
import { isRefusal } from "./server.js";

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
  #isSeen = false;

  constructor(root, server) {
    this.#root = root;
    this.#server = server;
  }

  /** Starts rendering. It is put off until now, so that a long chat costs only what is scrolled to. */
  start() {
    this.#isSeen = true;
    this.#catchUp();
  }

  append(text) {
    this.#text += text;
    this.#showUnrendered(text);
    this.#catchUp();
  }

  /** Renders a whole text at once, which also joins what pieces leave apart, such as a link and its target. */
  replace(text) {
    if (!this.#text || text !== this.#text) this.#showRaw(text);
    this.#text = text;
    this.#replaced = true;
    this.#catchUp();
  }

  async #catchUp() {
    if (this.#busy || !this.#isSeen) return;
    this.#busy = true;
    while (this.#replaced || this.#text.length - this.#rendered > (this.#rendered - this.#settled) * GROWTH) {
      await this.#render();
      await sleep(PAUSE_MS);
    }
    this.#busy = false;
  }

  async #render() {
    const [whole, end] = [this.#replaced, this.#text.length];
    this.#replaced = false;
    const source = this.#text.slice(whole ? 0 : this.#settled);
    const blocks = await this.#blocksOf(source);
    if (!blocks) this.#replaced ||= whole;
    if (!blocks || this.#replaced) return;

    if (whole) this.#root.replaceChildren();
    for (const node of [this.#unrendered, ...this.#openNodes]) node.remove();
    this.#root.append(...blocks.settled, ...blocks.open);
    this.#openNodes = blocks.open;
    this.#settled = end - blocks.openLength;
    this.#rendered = end;
    this.#unrendered.replaceChildren();
    this.#showUnrendered(this.#text.slice(end));
  }

  /** Has the server render a text. After an outage it resolves to null, once the server is back. */
  async #blocksOf(text) {
    if (!text) return { settled: [], open: [], openLength: 0 };
    try {
      return toBlocks(await this.#server.post("page/render", { text }));
    } catch (error) {
      if (isRefusal(error)) return toPlainBlock(text);
      await this.#server.whenBack();
      return null;
    }
  }

  #showRaw(text) {
    this.#root.replaceChildren();
    this.#unrendered.replaceChildren();
    this.#showUnrendered(text);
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
  return { settled: [], open: [element("p", { className: "plain", textContent: text })], openLength: text.length };
}

function parse(html) {
  const { content } = element("template", { innerHTML: serverHtml.createHTML(html) });
  for (const pre of content.querySelectorAll("pre")) {
    const frame = fromTemplate("code");
    frame.querySelector("span").textContent = pre.dataset.label ?? "";
    frame.querySelector("button").onclick = ({ target }) => copy(pre.textContent, target);
    pre.replaceWith(frame);
    frame.append(pre);
  }
  return [...content.children];
}

function lastTextBlock(node) {
  return node.lastElementChild?.matches(HOLDS_TEXT) ? lastTextBlock(node.lastElementChild) : node;
}
