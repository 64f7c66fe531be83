// A chat's messages as the server takes them.

/** Builds a chat completion's body. If `thinks` is false, the thinking switch is left out, to avoid a warning. */
export async function toRequest({ model, system, sampling, thinking, trims }, messages, attachments, thinks) {
  const goesOn = (message) => message.reasoning && message === messages.at(-1); // it was stopped while thinking
  const said = messages.filter((message) => message.content || message.attachments?.length || goesOn(message));
  const turns = await Promise.all(said.map((message) => toTurn(message, attachments)));
  return {
    ...sampling,
    model: model || undefined,
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    ...(thinking !== null && thinks !== false && { enable_thinking: thinking }),
    ...(trims && { overflow: "trim" }),
  };
}

async function toTurn({ role, content, reasoning, attachments: files = [] }, attachments) {
  if (!files.length) return { role, content, reasoning_content: reasoning || undefined };
  const parts = await Promise.all(files.map((file) => toPart(file, attachments)));
  return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
}

export async function toPart({ id, kind, name }, attachments) {
  const data = await attachments.get(id);
  if (data === undefined) throw new Error(`This browser no longer has ${name}. Edit its message to remove it.`);
  if (kind === "picture") return { type: "image_url", image_url: { url: data } };
  return { type: "text", text: `File: ${JSON.stringify(name)}\n${fenced(data)}\n` };
}

/** Wraps a text in a code fence that nothing in it can close. */
export function fenced(text) {
  const longest = (text.match(/`{3,}/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}
