// A chat's messages form a tree. Those with one parent are versions of each other, and one of them is shown.

const NO_PARENT = 0;

/** The line of messages that is shown, each with all of its versions. */
export function shownTurns(chat) {
  const children = Map.groupBy(chat.messages, (message) => message.parent);
  const turns = [];
  for (let versions = children.get(NO_PARENT); versions; versions = children.get(turns.at(-1).message.id)) {
    turns.push({ message: versions.find((version) => version.shown) ?? versions.at(-1), versions });
  }
  return turns;
}

export const shownMessages = (chat) => shownTurns(chat).map((turn) => turn.message);

export const versionsOf = (chat, message) => chat.messages.filter((other) => other.parent === message.parent);

export const parentOf = (chat, message) => chat.messages.find((other) => other.id === message.parent);

export const childrenOf = (chat, message) => chat.messages.filter((other) => other.parent === message.id);

/** Returns the shown message whose other version is `hidden`, or leads to it. */
export function forkOf(chat, hidden) {
  const shown = new Map(shownMessages(chat).map((message) => [message.parent, message]));
  let message = hidden;
  while (message && !shown.has(message.parent)) message = parentOf(chat, message);
  return shown.get(message?.parent);
}

/** Shows a message, and those that led to it. */
export function show(chat, message) {
  const shownUnder = new Map([[message.parent, message]]);
  let wanted = message.parent;
  for (const earlier of chat.messages.toReversed()) {
    if (earlier.id === wanted) shownUnder.set((wanted = earlier.parent), earlier);
  }
  for (const each of chat.messages) {
    if (shownUnder.has(each.parent)) each.shown = shownUnder.get(each.parent) === each;
  }
}

export function add(chat, fields, parent = NO_PARENT) {
  const message = { id: (chat.messages.at(-1)?.id ?? 0) + 1, parent, ...fields };
  chat.messages.push(message);
  show(chat, message);
  return message;
}

/**
 * Removes a question with its replies, or one reply, and returns what went. Later turns stay.
 * If the message has another version, that is shown, and the later turns follow its own.
 */
export function remove(chat, message) {
  const versions = versionsOf(chat, message);
  const other = versions[versions.indexOf(message) - 1] ?? versions[1];
  if (message.role !== "user" && !other) {
    // Its place stays, so that a question's children are always replies.
    Object.assign(message, { content: "", reasoning: "", outcome: { cause: "deleted" } });
    return [message];
  }
  const replies = message.role === "user" ? childrenOf(chat, message).filter(({ role }) => role === "assistant") : [];
  const removed = [message, ...replies];
  const shown = shownMessages(chat);
  const next = shown.slice(shown.indexOf(message)).find((later) => !removed.includes(later));
  const ids = new Set(removed.map((each) => each.id));
  chat.messages = chat.messages.filter((each) => !ids.has(each.id));
  if (other) {
    show(chat, other);
    moveToEnd(chat, ids);
  } else {
    for (const each of chat.messages) if (ids.has(each.parent)) each.parent = message.parent;
  }
  if (next) show(chat, next);
  return removed;
}

/** Puts all that followed the messages with `ids` after the last shown one. They get new ids, since ids must rise. */
function moveToEnd(chat, ids) {
  const end = shownMessages(chat).at(-1);
  const newIds = new Map([...ids].map((id) => [id, end.id]));
  let lastId = chat.messages.at(-1).id;
  for (const message of chat.messages) {
    if (!newIds.has(message.parent)) continue;
    newIds.set(message.id, ++lastId);
    Object.assign(message, { id: lastId, parent: newIds.get(message.parent) });
  }
  chat.messages.sort((a, b) => a.id - b.id);
}
