// Streams one reply into the last message of a chat.

/** Never throws: how the reply ended, or failed, is left in the message's `outcome`. */
export async function writeReply(server, chat, signal, onDelta) {
  const request = toRequest(chat);
  const message = chat.messages.at(-1);
  const outcome = (message.outcome = { model: chat.model, cause: "interrupted" }); // what a reload would leave
  try {
    for await (const chunk of server.chat(request, signal)) {
      const { delta = {}, stop_cause } = chunk.choices[0] ?? {};
      const [content, reasoning] = [delta.content ?? "", delta.reasoning_content ?? ""];
      message.content += content;
      message.reasoning = (message.reasoning ?? "") + reasoning;
      onDelta(content, reasoning);
      outcome.model = chunk.model;
      if (stop_cause) outcome.cause = stop_cause;
      if (chunk.warnings) outcome.warnings = chunk.warnings.map((warning) => warning.message);
      if (chunk.timings) outcome.speed = chunk.timings.predicted_per_second;
      if (chunk.usage) outcome.tokens = chunk.usage.total_tokens;
    }
  } catch (error) {
    Object.assign(outcome, signal.aborted ? { cause: "stopped" } : { cause: "error", error: error.message });
  }
}

function toRequest({ model, system, sampling, messages }) {
  const turns = messages
    .filter((message) => message.content)
    .map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning || undefined }));
  return {
    ...sampling,
    model: model || undefined,
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    ...(messages.at(-1).content && { continue_final_message: true, add_generation_prompt: false }),
  };
}
