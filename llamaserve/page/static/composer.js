// Where the next message is written, with its attachments, the thinking switch, Send and Stop.

import { byId, onEnter } from "./dom.js";
import { ContextMeter } from "./meter.js";
import { OtherDraft } from "./other-draft.js";

const DOUBLE_TAP_MS = 500;

export class Composer {
  #app;
  #meter;
  #otherDraft;
  #field = byId("prompt");
  #shown = null;
  #lastTap = -Infinity;

  constructor(app) {
    this.#app = app;
    this.#meter = new ContextMeter(app);
    this.#otherDraft = new OtherDraft(app);
    this.#listenToText();
    this.#listenToButtons();
    this.#listenToDrops();
  }

  draw() {
    const { current, models } = this.#app;
    if (current !== this.#shown) this.#take(current);
    byId("send").hidden = current.busy;
    byId("stop").hidden = !current.busy;
    byId("thinking").hidden = !models.thinks;
    byId("thinking").value = JSON.stringify(current.chat.thinking ?? null);
    this.#otherDraft.draw();
    this.noteChange();
  }

  /** Shows a draft whose text was changed elsewhere than in the field. */
  showText(conversation) {
    if (conversation !== this.#shown) return;
    this.#field.value = conversation.draft.message.content;
    conversation.tray.price();
  }

  /** Updates the token count, and the reason why the message can't be sent, if one is shown. */
  noteChange() {
    if (byId("obstacle").textContent) byId("obstacle").textContent = this.#obstacle();
    this.#meter.update();
  }

  #take(conversation) {
    this.#shown = conversation;
    byId("tray").replaceChildren(conversation.tray.node);
    this.showText(conversation);
    this.#meter.hide();
  }

  #obstacle() {
    try {
      this.#app.models.check();
      this.#app.current.tray.check();
      return "";
    } catch (error) {
      return error.message;
    }
  }

  #send() {
    const { busy, draft } = this.#app.current;
    if (busy || (byId("obstacle").textContent = this.#obstacle())) return;
    if (!draft.message.content.trim() && !draft.message.attachments.length) return;
    this.#field.value = "";
    this.#app.current.send();
  }

  #listenToText() {
    onEnter(this.#field, () => this.#send());
    // Wherever the focus is, unless an open edit has taken the files.
    addEventListener("paste", (event) => event.defaultPrevented || this.#app.current.tray.paste(event));
    this.#field.oninput = () => {
      this.#app.current.draft.message.content = this.#field.value;
      this.#app.current.saveDraft();
      this.noteChange();
    };
  }

  #listenToButtons() {
    byId("send").onclick = (event) => this.#isSingle(event) && this.#send();
    byId("stop").onclick = (event) => this.#isSingle(event) && this.#app.current.stop();
    // The field keeps the focus, and a phone its keyboard.
    byId("send").onmousedown = byId("stop").onmousedown = (event) => event.preventDefault();
    byId("attach").onclick = () => this.#app.current.tray.choose();
    byId("thinking").onchange = ({ target }) => this.#app.current.configure({ thinking: JSON.parse(target.value) });
  }

  /** Send and Stop take each other's place, so the second half of a double tap would press the other. */
  #isSingle({ detail: taps, timeStamp }) {
    if (taps && timeStamp - this.#lastTap < DOUBLE_TAP_MS) return false;
    if (taps) this.#lastTap = timeStamp;
    return true;
  }

  #listenToDrops() {
    const onFiles = (type, handle) => {
      addEventListener(type, (event) => event.dataTransfer.types.includes("Files") && handle(event));
    };
    const mark = (isOver) => byId("composer").classList.toggle("receiving", isOver);
    onFiles("dragover", (event) => {
      event.preventDefault();
      mark(true);
    });
    onFiles("dragleave", () => mark(false));
    onFiles("drop", (event) => {
      mark(false);
      if (!event.defaultPrevented) this.#app.current.tray.drop(event);
    });
  }
}
