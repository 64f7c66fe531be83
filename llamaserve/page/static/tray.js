// The attachments of a message that is being written, each with its cost or the reason why it can't be used.

import { isPicture, readDocument, readPicture } from "./attachments.js";
import { byId, element, fromTemplate, number, showOnly } from "./dom.js";
import { Pages } from "./pages.js";
import { describeFit, inTurn, pickEncoding, pickPages } from "./pickers.js";

// These were chosen by hand.
const FEW_SCANS = 8; // with more, the user is asked which to send
const REPLY_TOKENS = 2048; // are kept free when pages are fitted, or a quarter of a smaller context

export class Tray {
  node = element("ul", { className: "attachments", ariaLabel: "Attachments" });
  #typed;
  #attachments;
  #app;
  #earlier;
  #onChange;
  #chips = new Map(); // by attachment, or by file until it has been read
  #origins = new WeakMap(); // by attachment, the `pages` of its whole document and all the `attachments` made of them
  #latestPricing = 0;

  /** Changes the attachments of the message `typed` in place. `earlier` returns the messages before that one. */
  constructor(typed, app, { earlier, onChange }) {
    this.#typed = typed;
    this.#attachments = typed.attachments;
    this.#app = app;
    this.#earlier = earlier;
    this.#onChange = onChange;
    for (const attachment of typed.attachments) this.#show(attachment);
  }

  /** Throws an error that says why the message can't be sent yet, if it can't. */
  check() {
    if (this.node.querySelector("[aria-busy]")) throw new Error("An attachment is still being read.");
    if (this.node.querySelector(".error")) throw new Error("Remove the attachment that can't be used.");
  }

  /** Adds attachments that are stored already. */
  include(attachments) {
    for (const attachment of attachments) {
      if (this.#attachments.some(({ id }) => id === attachment.id)) continue;
      this.#attachments.push(attachment);
      this.#show(attachment, chipOf(attachment, this.#app.store.attachments));
    }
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

  drop(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser leaves the page for the file
    this.add(event.dataTransfer.files);
  }

  /** Reads them one after the other, so that they keep their order. */
  async add(files) {
    this.#app.server.allowAsking();
    const waiting = Array.from(files, (file) => [file, Object.assign(namedChip(file.name), { ariaBusy: true })]);
    for (const [file, chip] of waiting) this.#show(file, say(chip, "reading…"));
    for (const [file] of waiting) await this.#work(file, () => this.#read(file));
  }

  /** Counts each attachment's tokens for the chosen model, and says of a long document how much of it fits. */
  async price() {
    const [turn, model] = [++this.#latestPricing, this.#app.models.name];
    const attachments = [...this.#attachments];
    const tell = (attachment, ...status) => turn === this.#latestPricing && this.#tell(attachment, ...status);
    for (const attachment of attachments) tell(attachment, "counting tokens…");
    const counts = await Promise.all(attachments.map((attachment) => this.#app.counter.ofAttachment(attachment)));
    if (model !== this.#app.models.name) return;
    counts.forEach(({ tokens, isEstimate }, index) => Object.assign(attachments[index], { tokens, isEstimate }));
    for (const [index, attachment] of attachments.entries()) {
      if (turn !== this.#latestPricing) return;
      const { refusal } = counts[index];
      tell(attachment, ...(refusal ? [refusal, "error"] : await this.#describeCost(attachment)));
    }
    if (attachments.length) this.#onChange();
  }

  /** Hands the attachments over to a message. */
  take() {
    this.#chips.clear();
    this.#draw();
    return this.#attachments.splice(0);
  }

  /** Runs a step on a file or an attachment. Its chip is busy meanwhile, and shows any error. */
  async #work(key, step) {
    const chip = this.#chips.get(key);
    if (!chip) return;
    chip.ariaBusy = true;
    try {
      await step();
      this.price();
    } catch (error) {
      say(chip, error.message, "error");
    }
    chip.ariaBusy = null;
    this.#onChange();
  }

  async #read(file) {
    const { server } = this.#app;
    if (isPicture(file)) return this.#usePicture(file);
    try {
      await this.#useDocument(file, await readDocument(file, server));
    } catch (error) {
      if (error.code === "is_picture") return this.#usePicture(file);
      if (error.code !== "wrong_encoding") throw error;
      const choose = async () => this.#useDocument(file, await pickEncoding(file, server));
      this.#tell(file, "It is text in an older encoding than Unicode.", "error", ["Choose its encoding", choose]);
    }
  }

  async #usePicture(file) {
    const data = await readPicture(file, this.#app.server);
    await this.#replace([file], [{ kind: "picture", name: file.name, data }]);
  }

  async #useDocument(file, read) {
    if (!read) return;
    const pages = new Pages({ ...read, name: file.name, file });
    if (read.scans.length <= FEW_SCANS) return this.#usePages([file], pages, pages.numbers);
    const choose = () => this.#choosePages([file], pages);
    this.#tell(file, `It has ${read.scans.length} scanned pages, each a picture.`, "error", ["Choose pages", choose]);
  }

  async #choosePages(keys, pages) {
    const numbers = await pickPages(pages, await this.#room(keys), this.#app);
    if (numbers) await this.#usePages(keys, pages, numbers);
  }

  async #usePages(keys, pages, numbers) {
    const attachments = await this.#replace(keys, await pages.attachments(numbers, this.#app.server));
    for (const attachment of attachments) this.#origins.set(attachment, { pages, attachments, numbers });
  }

  /** Stores new attachments in place of a file, or of earlier ones, and returns them. */
  async #replace(keys, made) {
    const { store } = this.#app;
    const attachments = [];
    for (const { data, ...facts } of made) attachments.push({ id: await store.attachments.add(data), ...facts });
    const place = keys.find((key) => this.#chips.has(key));
    const chipsOfNew = attachments.map((attachment) => [attachment, this.#removable(attachment)]);
    const chips = [...this.#chips].flatMap((entry) => (entry[0] === place ? chipsOfNew : [entry]));
    const gone = place ? this.#attachments.filter((attachment) => keys.includes(attachment)) : attachments;
    this.#chips = new Map(chips.filter(([key]) => !keys.includes(key)));
    this.#attachments.splice(0, Infinity, ...[...this.#chips.keys()].filter((key) => !(key instanceof File)));
    this.#draw();
    this.#onChange();
    store.release(gone); // the new ones, if their file was removed meanwhile
    return attachments;
  }

  /** Resolves to the arguments of `#tell` for an attachment that has been counted. */
  async #describeCost(attachment) {
    const context = this.#app.models.card?.context_length;
    const { attachments = [attachment], pages: whole, numbers } = this.#origins.get(attachment) ?? {};
    const excess = attachment.tokens > context && `${cost(attachment)}, more than the context of ${number(context)}.`;
    if (attachment.kind !== "text") return excess ? [excess, "warning"] : [cost(attachment)];
    // After a reload, or in an edit, only the stored text is left to choose from.
    const text = whole ? "" : await this.#app.store.attachments.get(attachment.id);
    const pages = whole ?? new Pages({ name: attachment.name, note: attachment.note, text: text ?? "" });
    const action = pages.numbers.length > 1 && [`Choose ${pages.unit}s`, () => this.#choosePages(attachments, pages)];
    const room = await this.#room(attachments);
    const tokens = attachments.reduce((sum, each) => sum + (this.#chips.has(each) && (each.tokens ?? 0)), 0);
    const isPart = numbers?.length < pages.numbers.length;
    const isOutweighed = this.#attachments.some((other) => other.kind === "text" && other.tokens > tokens);
    const isFine = !excess && (tokens <= room || isOutweighed); // the longest is the one to shorten
    if (isFine) return [cost(attachment), "", (pages.unit === "page" || isPart) && action];
    const fit = await pages.fitting(room, this.#app).then((fitting) => describeFit(fitting, pages), () => "");
    return [`${excess || `${cost(attachment)}, which leaves too little room for a reply.`} ${fit}`, "warning", action];
  }

  /** Resolves to the tokens that `own` may take beside the chat, the other attachments that fit, and a reply. */
  async #room(own) {
    const { counter, current, models } = this.#app;
    const context = models.card?.context_length;
    if (!context) return Infinity;
    const before = current.chat.trims ? [] : this.#earlier();
    const attachments = this.#attachments.filter((other) => !(own.includes(other) || other.tokens > context));
    const { tokens } = await counter.ofPrompt(current.chat, before, { ...this.#typed, attachments });
    return Math.floor(context - tokens - Math.min(REPLY_TOKENS, context / 4));
  }

  /** Shows a chip's status. An `action` is the label of a button, and the step that it runs. */
  #tell(key, text, level = "", action = null) {
    const chip = this.#chips.get(key);
    if (!chip) return;
    const [label, step] = action || [];
    const button = say(chip, text, level).querySelector(".action");
    Object.assign(button, { textContent: label, hidden: !action });
    button.onclick = async () => {
      if (!chip.ariaBusy) await this.#work(key, () => inTurn(step));
      if (!button.isConnected) this.#focusText();
    };
  }

  #show(key, chip) {
    this.#chips.set(key, this.#removable(key, chip));
    this.#draw();
  }

  #removable(key, chip = chipOf(key, this.#app.store.attachments)) {
    const remove = element("button", { type: "button", textContent: "×", ariaLabel: `Remove ${key.name}` });
    remove.onclick = () => this.#remove(key);
    chip.append(remove);
    return chip;
  }

  #remove(key) {
    const index = this.#attachments.indexOf(key);
    if (index >= 0) this.#app.store.release(this.#attachments.splice(index, 1));
    this.#chips.delete(key);
    this.#draw();
    this.#focusText();
    this.#onChange();
    this.price(); // the others have more room
  }

  #focusText() {
    this.node.closest("form")?.querySelector("textarea").focus();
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
