// A chat as it is stored. docs/chat-page.md describes the format.

export const VERSION = 2;

// crypto.randomUUID is missing over plain HTTP.
export const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (n) => n.toString(36)).join("");

export function settingsOf({ model = "", system = "", sampling = {}, thinking = null, trims = false } = {}) {
  return { model, system, sampling, thinking, trims };
}

export function newChat(settings) {
  return { version: VERSION, id: newId(), revision: 0, updated: 0, title: "", ...settingsOf(settings), messages: [] };
}

export const isNew = (chat) => !chat.revision && !chat.messages.length;

export const attachmentsOf = (messages) => messages.flatMap((message) => message.attachments ?? []);

/** Returns a stored record as a chat, or null. An unreadable record is kept and exported, and never changed. */
export function readChat(record) {
  const chat = record?.version === 1 && isListOf(record.messages, isObject) ? fromVersion1(record) : record;
  return isChat(chat) ? chat : null;
}

/** Version 1 had one line of messages, and no versions of them. */
function fromVersion1(record) {
  const messages = record.messages.map((message, index) => ({ ...message, id: index + 1, parent: index }));
  return { ...record, version: VERSION, thinking: null, trims: false, messages };
}

function isChat(chat) {
  return (
    chat?.version === VERSION &&
    [chat.id, chat.title, chat.model, chat.system].every(isText) &&
    [chat.revision, chat.updated].every(Number.isFinite) &&
    isObject(chat.sampling) &&
    isListOf(chat.messages, isMessage) &&
    isTree(chat.messages)
  );
}

function isMessage(message) {
  const { model = "", cause = "", error = "", warnings = [] } = message?.outcome ?? {};
  return (
    ["user", "assistant"].includes(message?.role) &&
    [message.content, message.reasoning ?? "", model, cause, error].every(isText) &&
    isListOf(warnings, isText) &&
    isListOf(message.attachments ?? [], isAttachment)
  );
}

/** Checks that ids rise and that each message follows its parent, so that every message can be reached. */
function isTree(messages) {
  const seen = new Set([0]);
  const rises = (id, index) => Number.isSafeInteger(id) && id > (messages[index - 1]?.id ?? 0);
  return messages.every(({ id, parent }, index) => rises(id, index) && seen.has(parent) && seen.add(id));
}

const isAttachment = (file) => ["text", "picture"].includes(file?.kind) && [file.id, file.name].every(isText);
const isText = (value) => typeof value === "string";
export const isObject = (value) => typeof value === "object" && value !== null;
export const isListOf = (value, check) => Array.isArray(value) && value.every(check);
