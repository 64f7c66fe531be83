// Streams one reply into a chat's last shown message.

import { toRequest } from "./request.js";
import { shownMessages } from "./versions.js";

export const isEmpty = (reply) => !reply.content && !reply.reasoning;

export const isTooLong = ({ cause, code }) =>
  cause === "context_full" || ["context_length_exceeded", "request_too_large"].includes(code);

/** Never throws: how the reply ended, or failed, is left in the message's `outcome`. */
export async function writeReply({ server, store, models, limits }, chat, signal, onDelta) {
  const messages = shownMessages(chat);
  const message = messages.at(-1);
  const { outcome } = message;
  const goesOn = !isEmpty(message) && { continue_final_message: true, add_generation_prompt: false };
  server.allowAsking();
  try {
    const whole = await toRequest(chat, messages, store.attachments, models.thinks);
    const { request, warnings } = await limits.fit(whole, signal);
    if (warnings.length) outcome.warnings = warnings;
    for await (const chunk of server.chat({ ...request, ...goesOn }, signal)) {
      const { delta = {}, stop_cause } = chunk.choices[0] ?? {};
      const [content, reasoning] = [delta.content ?? "", delta.reasoning_content ?? ""];
      message.content += content;
      message.reasoning = (message.reasoning ?? "") + reasoning;
      onDelta(content, reasoning);
      outcome.model = chunk.model;
      if (stop_cause) outcome.cause = stop_cause;
      if (chunk.warnings) outcome.warnings = [...warnings, ...chunk.warnings.map((warning) => warning.message)];
      if (chunk.timings) outcome.speed = chunk.timings.predicted_per_second;
      if (chunk.usage) outcome.tokens = chunk.usage.total_tokens;
    }
  } catch ({ message: error, code }) {
    Object.assign(outcome, signal.aborted ? { cause: "stopped" } : { cause: "error", error, code });
  }
}
