// A chat as it is stored and exported. docs/chat-page.md describes the format.

const VERSION = 1;
const EXPORT = "llamaserve-chats";

// crypto.randomUUID is missing over plain HTTP.
export const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (n) => n.toString(36)).join("");

export function newChat({ model = "", system = "", sampling = {} } = {}) {
  return { version: VERSION, id: newId(), revision: 0, updated: 0, title: "", model, system, sampling, messages: [] };
}

export const titleFrom = (text) => text.trim().match(/.{0,60}/u)[0];

/** Whether this page understands a record. One that it doesn't is kept and exported, and never changed. */
export function isReadable(record) {
  return (
    record?.version === VERSION &&
    [record.id, record.title, record.model, record.system].every(isText) &&
    [record.revision, record.updated].every(Number.isFinite) &&
    isObject(record.sampling) &&
    isListOf(record.messages, isMessage)
  );
}

const isText = (value) => typeof value === "string";
const isObject = (value) => typeof value === "object" && value !== null;
const isListOf = (value, check) => Array.isArray(value) && value.every(check);
const isMessage = (message) =>
  ["user", "assistant"].includes(message?.role) &&
  [message.content, message.reasoning ?? ""].every(isText) &&
  isListOf(message.outcome?.warnings ?? [], isText);

export const toExport = (records) => JSON.stringify({ format: EXPORT, version: VERSION, chats: records }, null, 2);

export function fromExport(text) {
  const file = JSON.parse(text);
  if (file?.format !== EXPORT) throw new Error("It is not an export from this page.");
  if (file.version !== VERSION) throw new Error(`It has version ${file.version}, and this page reads ${VERSION}.`);
  if (!isListOf(file.chats, isObject)) throw new Error("Its list of chats is damaged.");
  return file.chats;
}

export function toMarkdown(chat) {
  const turns = chat.system ? [{ role: "system", content: chat.system }, ...chat.messages] : chat.messages;
  const speakers = { system: "System", user: "You", assistant: "Assistant" };
  return [`# ${chat.title}\n`, ...turns.map(({ role, content }) => `## ${speakers[role]}\n\n${content}\n`)].join("\n");
}
