// A chat's title is the start of its first question, until the user gives it another.

import { shownMessages } from "./versions.js";

const SUFFIXES = /^( \((copy|imported)\))*$/;

export const titleOf = (chat) => chat.title || "Empty chat";

export const hasOwnTitle = (chat) => suffixOf(chat) === undefined;

/** Runs `change`, and then has the title follow the first question, unless the chat has its own. */
export function withTitle(chat, change) {
  const suffix = suffixOf(chat);
  const result = change();
  const [first] = shownMessages(chat);
  if (suffix !== undefined) chat.title = first ? titleFrom(first) + suffix : "";
  return result;
}

/** With a blank name, the title follows the first question again. */
export function rename(chat, name) {
  chat.title = name.trim();
  if (!chat.title) withTitle(chat, () => {});
}

/** Returns what the page has added to a title that came from a version of the first question, or else undefined. */
function suffixOf({ title, messages }) {
  if (!title) return "";
  const starts = messages.filter(({ parent }) => !parent).map(titleFrom);
  const rests = starts.filter((start) => title.startsWith(start)).map((start) => title.slice(start.length));
  return rests.find((rest) => SUFFIXES.test(rest));
}

function titleFrom({ content, attachments = [] }) {
  const text = content.trim() || (attachments[0]?.name.trim() ?? "");
  return text.match(/.{0,60}/u)[0];
}
