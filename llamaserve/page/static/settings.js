// The dialog for a chat's system prompt and sampling. Each number field is named after its request field.

import { ask, byId } from "./dom.js";

/** What is typed here is in the chat's draft until it is saved or cancelled. */
export async function editSettings(conversation) {
  const { chat, draft } = conversation;
  const form = byId("settings").querySelector("form");
  const numbers = [...form.querySelectorAll("[type=number]")];
  const read = () => {
    const given = numbers.filter((field) => field.value !== "").map((field) => [field.name, field.valueAsNumber]);
    return { system: form.system.value, sampling: Object.fromEntries(given), trims: form.trims.checked };
  };
  const keep = (fields) => {
    draft.openSettings = fields;
    conversation.saveDraft();
  };

  const { system, sampling, trims } = draft.openSettings ?? chat;
  form.system.value = system;
  form.trims.checked = trims;
  for (const field of numbers) field.value = sampling[field.name] ?? "";
  form.oninput = () => keep(read());
  form.onsubmit = ({ submitter }) => {
    if (submitter.value !== "save") return;
    draft.openSettings = null;
    conversation.configure(read());
  };
  if (!(await ask(byId("settings")))) keep(null);
}
