// All chats as one JSON file, which can be imported.

import { attachmentsOf, isListOf, isObject, readChat, settingsOf, VERSION } from "./chat.js";
import { hasOwnTitle } from "./titles.js";

const FORMAT = "llamaserve-chats";

export async function toExport(store) {
  const ids = attachmentsOf(store.chats.flatMap((chat) => chat.messages)).map((file) => file.id);
  const entries = await Promise.all(ids.map(async (id) => [id, await store.attachments.get(id)]));
  const chats = [...store.chats, ...store.unreadable];
  return JSON.stringify({ format: FORMAT, version: VERSION, chats, attachments: Object.fromEntries(entries) }, null, 2);
}

export function fromExport(text) {
  const { version, chats, attachments } = parse(text);
  if (version > VERSION) throw new Error("It comes from a later llamaserve. Update this one to read it.");
  if (!(version >= 1 && isListOf(chats, isObject))) throw new Error("It is damaged. Export the chats again.");
  return { chats, attachments: Object.entries(attachments ?? {}).filter(([, data]) => typeof data === "string") };
}

function parse(text) {
  let file;
  try {
    file = JSON.parse(text);
  } catch {
    if (text.slice(0, 100).includes(FORMAT)) throw new Error("It is damaged or cut short. Export the chats again.");
  }
  if (file?.format !== FORMAT) throw new Error("It is not an export from this page. Choose a file from Export all.");
  return file;
}

/**
 * The imported records that bring something new, as they are to be stored. `stored` has the records by id.
 * One whose id is taken gets an id made from its content, so that a second import finds it there.
 */
export function newRecords(imported, stored) {
  const fresh = new Map();
  const holder = (id) => stored.get(id) ?? fresh.get(id);
  for (const raw of imported) {
    const record = readChat(raw) ?? raw;
    const spareId = `import-${hash(JSON.stringify(record))}`;
    if (holder(spareId) || holdsAll(holder(record.id), record)) continue;
    const title = readChat(record) && { title: `${record.title} (imported)` };
    if (typeof record.id === "string" && !holder(record.id)) fresh.set(record.id, record);
    else fresh.set(spareId, { ...record, id: spareId, ...title });
  }
  return [...fresh.values()];
}

function holdsAll(stored, imported) {
  if (!readChat(stored) || !readChat(imported)) return JSON.stringify(stored) === JSON.stringify(imported);
  const kept = new Map(stored.messages.map((message) => [message.id, message]));
  const files = (message) => String(attachmentsOf([message]).map((file) => file.id));
  const isKept = (message, own = kept.get(message.id)) =>
    own?.parent === message.parent &&
    own.content.startsWith(message.content) &&
    (own.reasoning ?? "").startsWith(message.reasoning ?? "") &&
    files(own) === files(message);
  const isTitleKept = stored.title === imported.title || !hasOwnTitle(imported);
  const areSettingsKept = settingsText(stored) === settingsText(imported);
  return isTitleKept && areSettingsKept && imported.messages.every((message) => isKept(message));
}

const settingsText = (chat) => JSON.stringify({ ...settingsOf(chat), sampling: Object.entries(chat.sampling).sort() });

/** FNV-1a, with the length. crypto.subtle is missing over plain HTTP. */
function hash(text) {
  let value = 0x811c9dc5;
  for (let index = 0; index < text.length; index++) value = Math.imul(value ^ text.charCodeAt(index), 0x01000193);
  return `${text.length}-${(value >>> 0).toString(36)}`;
}
