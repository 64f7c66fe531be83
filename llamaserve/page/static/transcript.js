// The open chat's messages. It keeps the end of a growing reply in view until the reader scrolls up.
// It does not scroll while a message is edited, since that would move the form from under the pointer.

import { byId, showOnly } from "./dom.js";

export class Transcript {
  #list = byId("transcript");
  #scroller = byId("scroller");
  #atBottom = true;

  constructor() {
    const scroller = this.#scroller;
    let previous = { top: 0, height: 0 };
    scroller.onscroll = () => {
      const { scrollTop: top, scrollHeight: height, clientHeight } = scroller;
      const nearEnd = height - top - clientHeight < 8;
      // Messages that shrink as they are rendered move the view up too.
      const scrolledUp = previous.top - top > Math.max(0, previous.height - height);
      if (nearEnd || scrolledUp) this.#atBottom = nearEnd;
      previous = { top, height };
    };
    const growth = new ResizeObserver(() => this.#atBottom && !this.isBeingEdited && this.scrollToBottom());
    growth.observe(this.#list);
    growth.observe(scroller);
  }

  draw({ turns, busy }) {
    showOnly(this.#list, turns.draw());
    if (this.#list.ariaBusy !== String(busy)) this.#list.ariaBusy = busy;
  }

  get isBeingEdited() {
    return this.#list.querySelector("form") !== null;
  }

  scrollToBottom() {
    this.#atBottom = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  scrollTo(node) {
    this.stayPut();
    node.scrollIntoView();
  }

  stayPut() {
    this.#atBottom = false;
  }
}
