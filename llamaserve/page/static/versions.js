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

export const childrenOf = (chat, message) => chat.messages.filter((other) => other.parent === message.id);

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

/** Removes a question with its replies, or one reply, and returns what went. Later turns stay. */
export function remove(chat, message) {
  const isQuestion = message.role === "user";
  const children = childrenOf(chat, message);
  if (!isQuestion && (children.length || versionsOf(chat, message).length === 1)) {
    // Its place stays, so that a question's children are always replies.
    Object.assign(message, { content: "", reasoning: "", outcome: { cause: "deleted" } });
    return [message];
  }
  const removed = [message, ...children.filter((child) => child.role === "assistant")];
  const shown = shownMessages(chat);
  const next = shown.slice(shown.indexOf(message)).find((later) => !removed.includes(later));
  const ids = new Set(removed.map((each) => each.id));
  chat.messages = chat.messages.filter((each) => !ids.has(each.id));
  for (const each of chat.messages) if (ids.has(each.parent)) each.parent = message.parent;
  if (next) show(chat, next);
  return removed;
}
