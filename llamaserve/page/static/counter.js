// Counts tokens with the chosen model, and estimates them where counting would download or load it unasked.

import { attachmentsOf } from "./chat.js";
import { toPart, toRequest } from "./request.js";
import { isRefusal } from "./server.js";

const BYTES_A_TOKEN = 4;
const FILLER = ".";

export class TokenCounter {
  #app;
  #counts = new Map();

  constructor(app) {
    this.#app = app;
  }

  /** Resolves to `tokens` and `isEstimate`, or to the server's `refusal`. It may load the model, to count a file. */
  async ofAttachment(attachment, stored = this.#app.store.attachments) {
    const { models } = this.#app;
    const model = models.name;
    try {
      const count = async () => this.#ofPart(model, await toPart(attachment, stored));
      if (models.isOnDisk) return { tokens: await this.#once([model, attachment.id], count), isEstimate: false };
    } catch (error) {
      if (isRefusal(error) && attachment.kind === "picture") return { refusal: error.message };
    }
    const text = attachment.kind === "text" && (await stored.get(attachment.id));
    return text ? { tokens: estimate(text), isEstimate: true } : {};
  }

  /** Counts the prompt if `typed` were sent after `messages`: its `tokens`, and whether that `isEstimate`. */
  async ofPrompt(chat, messages, typed) {
    const files = total(typed.attachments);
    const exact = this.#app.models.card?.state === "loaded" && (await this.#exactly(chat, messages, typed.content));
    const said = [chat.system, ...messages.map((message) => message.content)].join("\n\n");
    const [before, own] = exact || [estimate(said) + total(attachmentsOf(messages)), estimate(typed.content)];
    const isEstimate = !exact || typed.attachments.some((file) => file.isEstimate !== false);
    return { tokens: before + own + files, isEstimate };
  }

  /** Resolves to the tokens of a prompt that has only `messages`, or to Infinity if the server won't take it. */
  async ofMessages(chat, messages) {
    const { models, store } = this.#app;
    const count = async () => this.#count(await toRequest(chat, messages, store.attachments, models.thinks));
    return count().catch(() => Infinity);
  }

  /** The history is counted once, so that typing does not send it again and again. */
  #exactly(chat, messages, text) {
    const { models, store } = this.#app;
    const settings = { ...chat, model: models.name };
    const key = [models.name, chat.id, chat.revision, chat.system, chat.thinking, messages.map(({ id }) => id)];
    const history = async () => {
      const asked = [...messages, { role: "user", content: FILLER }];
      return (await this.#count(await toRequest(settings, asked, store.attachments, models.thinks))) - 1;
    };
    const own = text && this.#app.server.post("tokenize", { model: models.name, content: text, parse_special: false });
    return Promise.all([this.#once(key, history), own ? own.then(({ tokens }) => tokens.length) : 0]).catch(() => null);
  }

  async #ofPart(model, part) {
    const count = (...parts) => this.#count({ model, messages: [{ role: "user", content: parts }] });
    const filler = { type: "text", text: FILLER };
    return (await count(part, filler)) - (await this.#once([model], () => count(filler)));
  }

  async #count(whole) {
    const { request } = await this.#app.limits.fit(whole);
    return (await this.#app.server.post("v1/chat/completions/input_tokens", request)).input_tokens;
  }

  /** A refusal is remembered as a count is, since it would come again. */
  async #once(key, count) {
    const name = JSON.stringify(key);
    if (!this.#counts.has(name)) this.#counts.set(name, count());
    try {
      return await this.#counts.get(name);
    } catch (error) {
      if (!isRefusal(error)) this.#counts.delete(name);
      throw error;
    }
  }

  /** Forgets all counts, since after an edit of the catalog the same name may be another model. */
  forget() {
    this.#counts.clear();
  }
}

const estimate = (text) => Math.ceil(new TextEncoder().encode(text.trim()).length / BYTES_A_TOKEN);
const total = (attachments) => attachments.reduce((sum, { tokens }) => sum + (Number(tokens) || 0), 0);
