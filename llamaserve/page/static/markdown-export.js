// One chat as a Markdown file, in which no turn can swallow those after it.

import { fenced } from "./request.js";
import { titleOf } from "./titles.js";
import { shownMessages } from "./versions.js";

const SPEAKERS = { system: "System", user: "You", assistant: "Assistant" };
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const LIST_MARKER = /^ {0,3}(?:[-+*]|\d{1,9}[.)])(?: {1,4}(?=\S)| |$)/;
const OPENING_FENCE = /^ {0,3}(`{3,}(?=[^`]*$)|~{3,})/;
const OPENING_HTML = /^ {0,3}<(?![a-z]+:\S*>)/i;

/** Returns a chat as Markdown, with only the versions of its messages that are shown. */
export async function toMarkdown(chat, attachments) {
  const turns = [{ role: "system", content: chat.system }, ...shownMessages(chat)];
  const blocks = [`# ${escaped(titleOf(chat))}`];
  for (const { role, content, attachments: files = [] } of turns) {
    if (content || files.length) blocks.push(`## ${SPEAKERS[role]}`);
    for (const file of files) blocks.push(attachmentBlock(file, (await attachments.get(file.id)) ?? ""));
    const hasBareCode = role !== "assistant" && /^[ \t]+\S/m.test(content) && !content.includes("```");
    if (content) blocks.push(hasBareCode ? fenced(content) : closed(content));
  }
  return `${blocks.join("\n\n")}\n`;
}

/**
 * Returns Markdown that ends where its text does: a block of code that was cut gets its closing fence, and a line that
 * would start a block of HTML is escaped. It does not ask the server's parser, since an export must work without one.
 */
export function closed(markdown) {
  const indents = []; // of the text in each open list item
  let fence = null;
  const lines = markdown.split(/\r\n?|\n/).map((line) => {
    const spaced = line.replaceAll("\t", "    ");
    const indent = spaced.search(/[^ ]/);
    if (indent < 0) return line;
    for (; indent < indents.at(-1); indents.pop()) fence = null; // a block of code ends with its item
    let rest = spaced.slice(indents.at(-1) ?? 0);
    if (fence) {
      if (new RegExp(`^ {0,3}${fence}+ *$`).test(rest)) fence = null;
      return line;
    }
    for (let marker; !RULE.test(rest) && (marker = LIST_MARKER.exec(rest)); rest = rest.slice(marker[0].length)) {
      indents.push((indents.at(-1) ?? 0) + marker[0].length);
    }
    fence = OPENING_FENCE.exec(rest)?.[1];
    return OPENING_HTML.test(rest) ? line.replace("<", "\\<") : line;
  });
  if (fence) lines.push(" ".repeat(indents.at(-1) ?? 0) + fence);
  return lines.join("\n");
}

function attachmentBlock({ kind, name }, data) {
  return kind === "picture" ? `![${escaped(name)}](${data})` : `File: ${escaped(name)}\n\n${fenced(data)}`;
}

const escaped = (name) => name.replace(/\s/g, " ").replace(/[\\`*_[\]<>&$]/g, "\\$&");
