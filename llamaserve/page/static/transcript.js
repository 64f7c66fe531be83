// The open chat's messages. It keeps the end of a growing reply in view until the reader scrolls up.
// It does not scroll while a message is edited, since that would move the form from under the pointer.

import { byId, showOnly } from "./dom.js";
import { locate } from "./search.js";

export class Transcript {
  #list = byId("transcript");
  #scroller = byId("scroller");
  #atBottom = true;
  #target = null; // the `node` to keep in view while messages are rendered around it, and a `word` in it
  #changes = new MutationObserver(() => this.#adjust());

  constructor() {
    const scroller = this.#scroller;
    let previous = { top: 0, height: 0 };
    scroller.onscroll = () => {
      const { scrollTop: top, scrollHeight: height, clientHeight } = scroller;
      const nearEnd = height - top - clientHeight < 8;
      // Messages that shrink as they are rendered move the view up too.
      const scrolledUp = previous.top - top > Math.max(0, previous.height - height);
      if (nearEnd || scrolledUp) this.#atBottom = nearEnd && !this.#list.style.minHeight;
      previous = { top, height };
    };
    const growth = new ResizeObserver(() => this.#adjust());
    growth.observe(this.#list);
    growth.observe(scroller);
    for (const type of ["wheel", "pointerdown", "keydown"]) {
      addEventListener(type, () => this.#dropTarget(), { capture: true, passive: true });
    }
  }

  draw({ turns, busy }) {
    showOnly(this.#list, turns.draw());
    if (this.#list.ariaBusy !== String(busy)) this.#list.ariaBusy = busy;
  }

  get isBeingEdited() {
    return this.#list.querySelector("form") !== null;
  }

  scrollToBottom() {
    this.#dropTarget();
    CSS.highlights?.clear();
    this.#list.style.minHeight = "";
    this.#atBottom = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  /** Shows a message until the reader does anything. A search's `word` in it is marked. */
  scrollTo(node, word) {
    this.stayPut();
    this.#target = { node, word };
    this.#changes.observe(node, { childList: true, subtree: true });
    this.#adjust();
  }

  stayPut() {
    this.#atBottom = false;
  }

  /** Keeps the view where it is, even if the chat becomes shorter. */
  holdPlace() {
    this.stayPut();
    const [view, list] = [this.#scroller, this.#list].map((box) => box.getBoundingClientRect());
    this.#list.style.minHeight = `${view.bottom - list.top}px`;
  }

  #dropTarget() {
    this.#target = null;
    this.#changes.disconnect();
  }

  #adjust() {
    if (this.#target) this.#showTarget(this.#target);
    else if (this.#atBottom && !this.isBeingEdited) this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  #showTarget({ node, word }) {
    node.scrollIntoView();
    const range = word && rangeOf(word, node.querySelector(".content"));
    if (!range) return;
    CSS.highlights?.set("hit", new Highlight(range));
    const view = this.#scroller.getBoundingClientRect();
    this.#scroller.scrollTop += Math.max(0, range.getBoundingClientRect().top - view.top - view.height / 2);
  }
}

function rangeOf(word, root) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const place = locate(walker.currentNode.data, word);
    if (!place) continue;
    const range = new Range();
    range.setStart(walker.currentNode, place[0]);
    range.setEnd(walker.currentNode, place[1]);
    return range;
  }
  return null;
}
