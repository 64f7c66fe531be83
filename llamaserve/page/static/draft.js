// What has been typed in a chat and not sent. Each tab has its own, which starts as the latest of any tab.

import * as stored from "./stored-drafts.js";

const NEW_CHAT = "new";
const drafts = new Set();

addEventListener("beforeunload", (event) => [...drafts].some((draft) => draft.isAtRisk) && event.preventDefault());
addEventListener("storage", ({ key, newValue }) => key && !newValue && drafts.forEach((draft) => draft.shareAgain()));

/** Returns the attachments of this tab's drafts, and of the shared ones. */
export const draftedAttachments = () =>
  [...drafts, ...stored.readShared().map(({ fields }) => fields)].flatMap(stored.attachmentsIn);

export class Draft {
  message = { content: "", attachments: [] };
  edits = {}; // the open edits, each shaped as `message`, by the id of the message that it started from
  settings = null; // of a new chat, which has no record yet
  hasOwnSettings = false; // they were chosen, where others came from the chat before
  openSettings = null; // the fields of the settings dialog, while it is open
  #chat;
  #copy; // the `name` of the shared copy, when it was `saved`, and whether this tab wrote it (`isOwn`)
  #gist; // of that copy
  #seen; // the names of the shared copies that this tab has started from, taken or discarded
  #isKept = true;

  constructor(chat = NEW_CHAT) {
    const ofChat = () => stored.readShared().filter((record) => record.chat === chat);
    const record = stored.readOwn(chat) ?? ofChat().find(({ fields }) => stored.hasText(fields)) ?? ofChat()[0];
    const { fields, name, saved, isOwn = false, seen = [] } = record ?? {};
    Object.assign(this, fields);
    this.#chat = chat;
    this.#copy = { name, saved, isOwn };
    this.#gist = gistOf(this);
    this.#seen = new Set(name ? [...seen, name] : seen);
    drafts.add(this);
    this.shareAgain();
  }

  get attachments() {
    return stored.attachmentsIn(this);
  }

  get hasText() {
    return stored.hasText(this);
  }

  /** Whether closing the tab would lose text. */
  get isAtRisk() {
    return !this.#isKept && this.hasText;
  }

  /** A chat gets an id with its first message, and another if it becomes a copy. */
  save(chat = NEW_CHAT) {
    const [gist, hasMoved] = [gistOf(this), chat !== this.#chat];
    if (hasMoved) stored.writeOwn({ chat: this.#chat, seen: [...this.#seen] }); // so it starts from no other tab's
    if (hasMoved || gist !== this.#gist) {
      this.#withdraw();
      this.#copy = gist ? { name: stored.newName(), saved: Date.now(), isOwn: true } : {};
    }
    [this.#chat, this.#gist] = [chat, gist];
    this.#isKept = stored.writeOwn({ ...this.#record, seen: [...this.#seen] });
    this.shareAgain();
  }

  /** A tab that starts from a copy withdraws it with its first change. If the writer is still open, it puts it back. */
  shareAgain() {
    if (this.#copy.isOwn) stored.share(this.#record);
  }

  discard() {
    drafts.delete(this);
    this.#withdraw();
    stored.forgetOwn(this.#chat);
  }

  /** Returns the latest text that another tab has left unsent here. A new chat also gets that of deleted chats. */
  findOther(chatExists) {
    const belongs = (chat) => chat === this.#chat || (this.#chat === NEW_CHAT && !chatExists(chat));
    const isNews = ({ name, fields }) => name !== this.#copy.name && !this.#seen.has(name) && stored.hasText(fields);
    return stored.readShared().find((other) => belongs(other.chat) && isNews(other));
  }

  /** Stops offering what `findOther` returned. */
  dismiss({ name }) {
    this.#seen.add(name);
    stored.withdraw(name);
  }

  get #record() {
    return { ...this.#copy, chat: this.#chat, fields: { ...this } };
  }

  #withdraw() {
    if (this.#copy.name) stored.withdraw(this.#copy.name);
  }
}

/** Returns what the user has put into a draft as a string, which is empty if that is nothing. */
function gistOf(draft) {
  const typed = stored.typedIn(draft).map(({ content, attachments }) => [content, attachments.map(({ id }) => id)]);
  const settings = [draft.hasOwnSettings && draft.settings, draft.openSettings].filter(Boolean);
  return stored.hasText(draft) || settings.length ? JSON.stringify([typed, Object.keys(draft.edits), settings]) : "";
}
