// Streams one reply into a message.

/** Never throws: how the reply ended, or failed, is left in the message's `outcome`. `request` is a promise. */
export async function writeReply(server, request, message, signal, onDelta) {
  const { outcome } = message;
  const goesOn = message.content && { continue_final_message: true, add_generation_prompt: false };
  try {
    for await (const chunk of server.chat({ ...(await request), ...goesOn }, signal)) {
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
  } catch ({ message: error, code }) {
    Object.assign(outcome, signal.aborted ? { cause: "stopped" } : { cause: "error", error, code });
  }
}
