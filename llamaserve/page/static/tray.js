// The attachments of a message that is being written, each with its cost or the reason why it can't be used.

import { readAttachment } from "./attachments.js";
import { byId, element, fromTemplate, number, showOnly } from "./dom.js";

export class Tray {
  node = element("ul", { className: "attachments", ariaLabel: "Attachments" });
  #attachments;
  #app;
  #onChange;
  #chips = new Map(); // by attachment, or by file until it has been read

  /** Changes `attachments` in place. */
  constructor(attachments, app, onChange) {
    this.#attachments = attachments;
    this.#app = app;
    this.#onChange = onChange;
    for (const attachment of attachments) this.#show(attachment, chipOf(attachment, app.store.attachments));
  }

  /** Throws an error that says why the message can't be sent yet, if it can't. */
  check() {
    if (this.node.querySelector("[aria-busy]")) throw new Error("An attachment is still being read.");
    if (this.node.querySelector(".error")) throw new Error("Remove the attachment that can't be used.");
  }

  choose() {
    const input = byId("attach-files");
    input.value = "";
    input.onchange = () => this.add(input.files);
    input.click();
  }

  paste(event) {
    const { files, types } = event.clipboardData;
    // An office program offers a picture of the copied text too.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    this.add(files);
  }

  /** Reads them one after the other, so that they keep their order. */
  async add(files) {
    const waiting = Array.from(files, (file) => [file, Object.assign(namedChip(file.name), { ariaBusy: true })]);
    for (const [file, chip] of waiting) this.#show(file, say(chip, "reading…"));
    for (const [file, chip] of waiting) {
      await this.#read(file).catch((error) => say(chip, error.message, "error"));
      chip.ariaBusy = null;
      this.#onChange();
    }
  }

  /** Counts each attachment's tokens for the chosen model. */
  price() {
    for (const attachment of this.#attachments) this.#price(attachment);
  }

  /** Hands the attachments over to a message. */
  take() {
    this.#chips.clear();
    this.#draw();
    return this.#attachments.splice(0);
  }

  async #read(file) {
    const { server, store } = this.#app;
    const { data, ...facts } = await readAttachment(file, server);
    const attachment = { id: await store.attachments.add(data), name: file.name, ...facts };
    if (!this.#chips.delete(file)) return store.release([attachment]); // it was removed meanwhile
    this.#attachments.push(attachment);
    this.#show(attachment, chipOf(attachment, store.attachments));
    this.#price(attachment);
  }

  async #price(attachment) {
    const { counter, models } = this.#app;
    const [model, chip] = [models.name, this.#chips.get(attachment)];
    say(chip, "counting tokens…");
    const { tokens, isEstimate, refusal } = await counter.ofAttachment(attachment);
    if (model !== models.name) return;
    Object.assign(attachment, { tokens, isEstimate });
    const context = models.card?.context_length;
    if (refusal) say(chip, refusal, "error");
    else if (tokens > context) say(chip, `${cost(attachment)}, more than the context of ${number(context)}`, "warning");
    else say(chip, cost(attachment));
    this.#onChange();
  }

  #show(key, chip) {
    const remove = element("button", { type: "button", textContent: "×", ariaLabel: `Remove ${key.name}` });
    remove.onclick = () => this.#remove(key);
    chip.append(remove);
    this.#chips.set(key, chip);
    this.#draw();
  }

  #remove(key) {
    const index = this.#attachments.indexOf(key);
    if (index >= 0) this.#app.store.release(this.#attachments.splice(index, 1));
    this.#chips.delete(key);
    this.#draw();
    this.node.closest("form").querySelector("textarea").focus();
    this.#onChange();
  }

  #draw() {
    showOnly(this.node, [...this.#chips.values()]);
  }
}

/** Returns an attachment's chip. A click on its name previews what the model gets. */
export function chipOf(attachment, store) {
  const chip = say(namedChip(attachment.name), cost(attachment));
  const data = store.get(attachment.id);
  chip.querySelector(".note").textContent = attachment.note ?? "";
  Object.assign(chip.querySelector(".name"), { disabled: false, onclick: async () => preview(attachment, await data) });
  if (attachment.kind === "picture") data.then((url) => showPicture(chip.querySelector("img"), url));
  return chip;
}

function namedChip(name) {
  const chip = fromTemplate("attachment");
  Object.assign(chip.querySelector(".name"), { textContent: name, title: name });
  return chip;
}

function say(chip, textContent, level = "") {
  Object.assign(chip.querySelector("[role=status]"), { textContent, className: level });
  return chip;
}

function cost({ tokens, isEstimate }) {
  return Number.isFinite(tokens) ? `${isEstimate ? "about " : ""}${number(tokens)} tokens` : "tokens not counted";
}

function showPicture(image, url) {
  image.hidden = !url?.startsWith("data:image/");
  if (!image.hidden) image.src = url;
}

function preview({ kind, name }, data) {
  const dialog = byId("preview");
  const text = data === undefined ? "This browser no longer has the file." : kind === "text" ? data : "";
  dialog.querySelector("h2").textContent = name;
  Object.assign(dialog.querySelector("pre"), { textContent: text, hidden: !text });
  showPicture(dialog.querySelector("img"), kind === "picture" ? data : "");
  dialog.showModal();
}
