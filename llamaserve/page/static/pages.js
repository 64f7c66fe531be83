// A document as pages that can be chosen, and how many of them fit. Without page marks, its lines take their place.

import { readScans } from "./attachments.js";
import { newId } from "./chat.js";

const PAGE_MARK = /^\[Page (\d+) of \d+\](?:\n|$)/;
const BEFORE_PAGE = /\n\n(?=\[Page \d+ of \d+\](?:\n|$))/;
const PART_NOTE = /^Only (?:page|line)s? ([\d, -]+) of (\d+)\. ?/;
const LONGEST_TOKEN = 20; // characters, on average over a text. It bounds what is sent to be counted.
const MOST_SCANS = 100; // the server's usual limit on a request's pictures

export class Pages {
  name;
  note;
  unit; // "page" or "line"
  #texts; // by number
  #wholeLength; // of the document, if this is a part that was chosen from it earlier
  #scans;
  #file;
  #id = newId();

  /**
   * `scans` are the numbers of the pages that are sent as pictures, which are made from `file`.
   * If the `note` says that the text is a part, its lines keep the numbers that they have in the whole.
   */
  constructor({ name, text, note = "", scans = [], file = null }) {
    const [part, ranges = "1-", wholeLength] = PART_NOTE.exec(note) ?? [];
    Object.assign(this, { name, note: note.replace(PART_NOTE, ""), unit: PAGE_MARK.test(text) ? "page" : "line" });
    const pages = this.unit === "page" ? text.split(BEFORE_PAGE).map((page) => [+PAGE_MARK.exec(page)[1], page]) : [];
    this.#texts = new Map(pages);
    if (!pages.length || this.#texts.size < pages.length) {
      this.unit = "line"; // also for a text that only looks as if it had pages
      const [lines, numbers] = [text.replace(/\n$/, "").split("\n"), fromRanges(ranges)];
      if (part) lines.shift(); // it tells the model so
      this.#texts = new Map(lines.map((line) => [numbers.next().value, line]));
    }
    this.#wholeLength = part && Number(wholeLength);
    this.#scans = new Set(scans);
    this.#file = file;
  }

  get numbers() {
    return [...this.#texts.keys()];
  }

  /** Resolves to the attachments for some pages, each with its `data` and no id: their text, and then their scans. */
  async attachments(numbers, server) {
    const scans = numbers.filter((page) => this.#scans.has(page));
    if (scans.length > MOST_SCANS) throw new Error(`Choose at most ${MOST_SCANS} scanned pages.`);
    const pictures = (await readScans(this.#file, server, scans)).map((data, index) => {
      return { kind: "picture", name: `${this.name}, page ${scans[index]}`, note: "A scanned page.", data };
    });
    if (scans.length === numbers.length) return pictures;
    const note = [this.#isPart(numbers) && `Only ${this.#describe(numbers)}.`, this.note].filter(Boolean).join(" ");
    return [{ kind: "text", name: this.name, ...(note && { note }), data: this.#text(numbers) }, ...pictures];
  }

  /** Resolves to the `tokens` that some pages take, and any `refusal` of their scans, which all count as the first. */
  async cost(numbers, { counter, server }) {
    const count = async (kind, key, data) => {
      const attachment = { id: `${this.#id} ${key}`, kind, name: this.name };
      return { tokens: 0, ...(await counter.ofAttachment(attachment, { get: data })) };
    };
    const scans = numbers.filter((page) => this.#scans.has(page)).length;
    const firstScan = async () => (await readScans(this.#file, server, [...this.#scans].slice(0, 1)))[0];
    const text = await count("text", toRanges(numbers), () => this.#text(numbers));
    const scan = scans ? await count("picture", "scan", firstScan) : { tokens: 0 };
    return { tokens: text.tokens + scans * scan.tokens, refusal: scan.refusal };
  }

  /** Resolves to how many pages, from the first, take no more than `room` tokens. */
  async fitting(room, app) {
    const { numbers } = this;
    let [characters, scans] = [0, 0];
    const isTooMany = (page) => {
      characters += this.#texts.get(page).length;
      scans += this.#scans.has(page);
      return characters > room * LONGEST_TOKEN || scans > MOST_SCANS;
    };
    const firstTooMany = numbers.findIndex(isTooMany);
    let [least, most] = [0, firstTooMany < 0 ? numbers.length : firstTooMany];
    while (least < most) {
      const middle = Math.ceil((least + most) / 2);
      if ((await this.cost(numbers.slice(0, middle), app)).tokens <= room) least = middle;
      else most = middle - 1;
    }
    return least;
  }

  /** Returns the numbers that a text such as "1-12, 15" names, in order. Throws if it names none, or others. */
  parse(typed) {
    const ranges = typed.replace(/\s*[-–—]\s*/g, "-").split(/[\s,;]+/).filter(Boolean).map((range) => {
      const [, first, dash, last] = /^(\d+)(-?)(\d*)$/.exec(range) ?? [];
      const ends = [+first, dash ? +(last || this.numbers.at(-1)) : +first];
      if (first && ends[0] <= ends[1] && ends.every((end) => this.#texts.has(end))) return ends;
      throw new Error(`${range} is not among the ${this.unit}s ${toRanges(this.numbers)}.`);
    });
    if (!ranges.length) throw new Error(`Name some ${this.unit}s, as in 1-12, 15.`);
    return this.numbers.filter((page) => ranges.some(([first, last]) => first <= page && page <= last));
  }

  #isPart(numbers) {
    return numbers.length < (this.#wholeLength ?? this.#texts.size);
  }

  #describe(numbers) {
    const last = this.#wholeLength ?? this.numbers.at(-1);
    return `${this.unit}${numbers.length > 1 ? "s" : ""} ${toRanges(numbers)} of ${last}`;
  }

  /** The model is told that it has a part: by each page's mark, or by a first line. */
  #text(numbers) {
    const texts = numbers.map((page) => this.#texts.get(page));
    if (this.unit === "page") return texts.join("\n\n");
    return (this.#isPart(numbers) ? [`[Only ${this.#describe(numbers)}]`, ...texts] : texts).join("\n");
  }
}

/** Yields the numbers that `toRanges` has written. A range such as "1-" has no end. */
function* fromRanges(ranges) {
  for (const range of ranges.split(", ")) {
    const [first, last = first] = range.split("-");
    for (let number = Number(first); !last || number <= last; number++) yield number;
  }
}

/** Writes rising numbers as in "1-12, 15". */
export function toRanges(numbers) {
  const ranges = [];
  for (const page of numbers) {
    if (ranges.at(-1)?.[1] === page - 1) ranges.at(-1)[1] = page;
    else ranges.push([page, page]);
  }
  return ranges.map(([first, last]) => (first === last ? first : `${first}-${last}`)).join(", ");
}
