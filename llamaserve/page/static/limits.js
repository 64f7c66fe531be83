// Keeps a request within the server's limits on a body's size and on pictures, since each turn sends the whole chat.
//
// Every step changes many turns at once, and is the same for the next request, which then finds its prompt cached.

import { formatSize } from "./dom.js";

const SMALLER_PICTURES = new Map([[2 ** 20, "one megapixel"], [2 ** 18, "a quarter of a megapixel"]]);
const SPARE_BYTES = 1024; // for the fields that are added later
const LEFT_OUT = { type: "text", text: "[left out: an older picture]" };

export class RequestLimits {
  #server;
  #scaled = new Map(); // by the number of pixels, and then by the picture's data URL

  constructor(server) {
    this.#server = server;
  }

  /** Resolves to the `request` as it can be sent, and `warnings` that say what it lacks. Throws if nothing helps. */
  async fit(whole, signal) {
    if (!whole.messages.some(({ content }) => Array.isArray(content))) return { request: whole, warnings: [] };
    const { max_body: mostBytes, max_pictures: mostPictures } = await this.#server.get("page/limits", signal);
    const fits = (messages) => new Blob([JSON.stringify({ ...whole, messages })]).size + SPARE_BYTES <= mostBytes;
    const limit = `the server's limit of ${formatSize(mostBytes)} on a request (max_body)`;
    const warnings = [];

    const fewEnough = withoutOldPictures(whole.messages, (messages) => picturesIn(messages).length <= mostPictures);
    let messages = fewEnough;
    for (const [pixels, size] of SMALLER_PICTURES) {
      if (!picturesIn(messages).length || fits(messages)) break;
      messages = await this.#scaledTo(pixels, fewEnough, signal);
      warnings[0] = `The pictures were scaled down to ${size}, to fit ${limit}.`;
    }
    messages = withoutOldPictures(messages, fits);
    const pictures = picturesIn(whole.messages).length - picturesIn(messages).length;
    const cause = picturesIn(messages).length < picturesIn(fewEnough).length ? limit : "the server's max_pictures";
    if (pictures) warnings.push(`The oldest pictures (${pictures}) were left out, to fit ${cause}.`);

    if (whole.overflow === "trim") messages = withoutOldTurns(messages, fits);
    const turns = whole.messages.length - messages.length;
    if (turns) warnings.push(`The oldest messages (${turns}) were left out, to fit ${limit}.`);
    if (fits(messages)) return { request: { ...whole, messages }, warnings };
    throw Object.assign(new Error(`The attachments are larger than ${limit}.`), { code: "request_too_large" });
  }

  /** The server scales them, since a browser that resists fingerprinting reads noise from a canvas. */
  async #scaledTo(pixels, messages, signal) {
    const scaled = this.#scaled.get(pixels) ?? new Map();
    this.#scaled.set(pixels, scaled);
    for (const { image_url: picture } of picturesIn(messages)) {
      if (scaled.has(picture.url)) continue;
      const { url } = await this.#server.post("page/picture", { data: picture.url, most_pixels: pixels }, signal);
      scaled.set(picture.url, url.length < picture.url.length ? url : picture.url);
    }
    const smaller = (part) => ({ ...part, image_url: { url: scaled.get(part.image_url.url) } });
    return mapParts(messages, (part) => (part.image_url ? smaller(part) : part));
  }
}

/** Leaves out the oldest pictures until `isEnough`. Those of the last question stay. */
function withoutOldPictures(messages, isEnough) {
  const old = picturesIn(messages.slice(0, lastQuestion(messages)));
  const without = (gone) => mapParts(messages, (part) => (gone.includes(part) ? LEFT_OUT : part));
  return firstThat(isEnough, old.length, (count) => without(old.slice(0, count)));
}

function withoutOldTurns(messages, isEnough) {
  const questions = messages.flatMap(({ role }, index) => (role === "user" ? [index] : []));
  const from = (cut) => messages.filter(({ role }, index) => index >= cut || role === "system");
  return firstThat(isEnough, questions.length - 1, (count) => from(questions[count]));
}

/** Returns `without(count)` for the first count that `isEnough`, going up to `most` in steps of four. */
function firstThat(isEnough, most, without) {
  for (let count = 0; count < most; count += 4) if (isEnough(without(count))) return without(count);
  return without(most);
}

const lastQuestion = (messages) => messages.findLastIndex(({ role }) => role === "user");
const partsOf = ({ content }) => (Array.isArray(content) ? content : []);
const picturesIn = (messages) => messages.flatMap(partsOf).filter((part) => part.image_url);

function mapParts(messages, change) {
  return messages.map((each) => (partsOf(each).length ? { ...each, content: each.content.map(change) } : each));
}
