// Finds the chats that hold every word of a query, in their title or in any version of any message.

import { shownMessages } from "./versions.js";

const BEFORE = 20; // characters of a snippet
const AFTER = 60;
const ACCENTS = /[\u0300-\u036f\u0591-\u05bd\u064b-\u065f]/g; // also the vowel marks of Hebrew and Arabic
// Unicode does not take these apart.
const LETTERS = { ß: "ss", æ: "ae", œ: "oe", ø: "o", ł: "l", đ: "d", ı: "i", ς: "σ", "’": "'" };
const LETTER = new RegExp(`[${Object.keys(LETTERS).join("")}]`, "g");

const foldedTexts = new WeakMap(); // by message, since folding all chats again at each key would be slow

/**
 * Each result has its `chat`, the best `hit` in a shown message, and the best `hiddenHit` in another version.
 * A hit has the message's `id`, the `word` that was found, and a `snippet` in three parts.
 */
export function search(chats, query) {
  const words = fold(query).split(/\s+/).filter(Boolean);
  if (!words.length) return chats.map((chat) => ({ chat }));
  const holds = (chat, word) => fold(chat.title).includes(word) || chat.messages.some((each) => has(each, word));
  return chats
    .filter((chat) => words.every((word) => holds(chat, word)))
    .map((chat) => {
      const shown = new Set(shownMessages(chat));
      const hidden = chat.messages.filter((message) => !shown.has(message));
      return { chat, hit: bestHit(shown, words), hiddenHit: bestHit(hidden, words) };
    });
}

/** Returns where a hit's word starts and ends in a text, or null. */
export function locate(text, word) {
  const start = fold(text).indexOf(word);
  if (start < 0) return null;
  return [longestStart(text, start), Math.max(longestStart(text, start + word.length), longestStart(text, start) + 1)];
}

/** Returns the length of the longest start of `text` that folds to at most `length` characters. */
function longestStart(text, length) {
  let [low, high] = [0, text.length];
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    if (fold(text.slice(0, middle)).length <= length) low = middle;
    else high = middle - 1;
  }
  return low;
}

/** The best message is the first of those with the most words. */
function bestHit(messages, words) {
  let best = { found: [] };
  for (const message of messages) {
    const found = words.filter((word) => has(message, word));
    if (found.length > best.found.length) best = { message, found };
  }
  if (!best.message) return undefined;
  const [text, [word]] = [textOf(best.message), best.found];
  const [start, end] = locate(text, word);
  const before = start > BEFORE ? `…${text.slice(start - BEFORE, start)}` : text.slice(0, start);
  const snippet = [before, text.slice(start, end), text.slice(end, end + AFTER)].map((part) => part.toWellFormed());
  return { id: best.message.id, word, snippet };
}

function has(message, word) {
  if (foldedTexts.get(message)?.content !== message.content) {
    foldedTexts.set(message, { content: message.content, folded: fold(textOf(message)) });
  }
  return foldedTexts.get(message).folded.includes(word);
}

const textOf = ({ content, attachments = [] }) => [content, ...attachments.map(({ name }) => name)].join("\n");

/** Returns a text without case and accents. */
function fold(text) {
  return text.normalize("NFKD").toLowerCase().replace(ACCENTS, "").replace(LETTER, (letter) => LETTERS[letter]);
}
