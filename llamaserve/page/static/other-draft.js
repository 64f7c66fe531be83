// Offers what another tab, open or closed, has left unsent in the open chat.

import { byId } from "./dom.js";
import { attachmentsIn, typedIn } from "./stored-drafts.js";

const SHOWN_CHARACTERS = 200;

export class OtherDraft {
  #app;
  #offered;

  constructor(app) {
    this.#app = app;
    byId("take-draft").onclick = () => this.#dismiss({ isTaken: true });
    byId("discard-draft").onclick = () => confirm("Discard the other tab's text?") && this.#dismiss({ isTaken: false });
    addEventListener("storage", () => app.isLoaded && this.draw());
  }

  draw() {
    const { current, store } = this.#app;
    this.#offered = current.draft.findOther((id) => store.find(id));
    byId("other-draft").hidden = !this.#offered;
    if (!this.#offered) return;
    const { fields } = this.#offered;
    const texts = [...typedIn(fields).map(({ content }) => content), ...attachmentsIn(fields).map(({ name }) => name)];
    const start = texts.join(" ").trim().slice(0, SHOWN_CHARACTERS);
    byId("other-draft").querySelector("q").textContent = start.toWellFormed();
  }

  #dismiss({ isTaken }) {
    const { current, store } = this.#app;
    const { fields } = this.#offered;
    current.draft.dismiss(this.#offered);
    current.addToDraft(isTaken ? typedIn(fields) : []);
    store.release(attachmentsIn(fields));
    this.draw();
    byId("prompt").focus();
  }
}
