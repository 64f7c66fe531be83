// Finds the chats that hold every word of a query, in their title or in any version of any message.

const BEFORE = 20; // characters of a snippet
const AFTER = 60;

/** Each result has its `chat`, and for a match in a message, that `message` and a `snippet` in three parts. */
export function search(chats, query) {
  const words = query.split(/\s+/).filter(Boolean);
  const patterns = words.map((word) => new RegExp(word.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "iu"));
  return chats.flatMap((chat) => {
    const places = patterns.map((pattern) => findIn(chat, pattern));
    return places.every(Boolean) ? [{ chat, ...places.find((place) => place.message) }] : [];
  });
}

function findIn(chat, pattern) {
  for (const message of chat.messages) {
    for (const text of [message.content, ...(message.attachments ?? []).map((file) => file.name)]) {
      const match = pattern.exec(text);
      if (match) return { message, snippet: around(match) };
    }
  }
  return pattern.test(chat.title) && {};
}

function around({ 0: word, index, input }) {
  const end = index + word.length;
  const before = index > BEFORE ? `…${input.slice(index - BEFORE, index)}` : input.slice(0, index);
  return [before.toWellFormed(), word, input.slice(end, end + AFTER).toWellFormed()];
}
