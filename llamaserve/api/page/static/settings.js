// The dialog for a chat's system prompt and sampling. Each number field is named after its request field.

import { ask, byId } from "./dom.js";

/** Resolves to the new `system` and `sampling`, or to null if the user cancels. */
export async function askForSettings({ system, sampling }) {
  const form = byId("settings").querySelector("form");
  const fields = [...form.querySelectorAll("input")];
  form.system.value = system;
  for (const field of fields) field.value = sampling[field.name] ?? "";
  if (!(await ask(byId("settings")))) return null;
  const given = fields.filter((field) => field.value !== "").map((field) => [field.name, field.valueAsNumber]);
  return { system: form.system.value, sampling: Object.fromEntries(given) };
}
