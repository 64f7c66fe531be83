// Drafts in Web Storage, which writes at once, so that a reload never comes too soon.
//
// A tab keeps its own draft of each chat in sessionStorage, for its reloads. It also shares a copy in localStorage,
// which outlives the tab. Each copy has a name of its own and never changes, so no tab can write over another's.

import { newId } from "./chat.js";
import { inBrowser, inTab } from "./preferences.js";

const VERSION = 2;
const PREFIX = "draft.";

export function readOwn(chat) {
  const [name, text] = [PREFIX + chat, inTab.get(PREFIX + chat)];
  const record = parse(name, text);
  // Version 1 gave the copy the chat's name, so it may be another tab's by now.
  return record?.name === name && inBrowser.get(name) !== text ? { ...record, name: null } : record;
}

/** Returns whether the browser kept it. */
export const writeOwn = (record) => inTab.set(PREFIX + record.chat, JSON.stringify({ ...record, version: VERSION }));

export const forgetOwn = (chat) => inTab.remove(PREFIX + chat);

/** Returns the copies of all tabs, open or closed, the latest first. */
export function readShared() {
  const records = inBrowser.names(PREFIX).map((name) => parse(name, inBrowser.get(name)));
  return records.filter(Boolean).sort((a, b) => b.saved - a.saved);
}

export const newName = () => PREFIX + newId();

export function share({ name, chat, saved, fields }) {
  if (!inBrowser.get(name)) inBrowser.set(name, JSON.stringify({ version: VERSION, name, chat, saved, fields }));
}

export const withdraw = (name) => inBrowser.remove(name);

/** Returns what is typed in a draft's fields: the next message, and each open edit. */
export const typedIn = ({ message, edits }) => [message, ...Object.values(edits)];

export const attachmentsIn = (fields) => typedIn(fields).flatMap((typed) => typed.attachments);

export const hasText = (fields) => typedIn(fields).some(({ content, attachments }) => content || attachments.length);

function parse(name, text) {
  try {
    const { version, ...rest } = JSON.parse(text);
    if (version === 1) return { name, chat: name.slice(PREFIX.length), saved: 0, fields: rest };
    return version === VERSION ? rest : null;
  } catch {
    return null;
  }
}
