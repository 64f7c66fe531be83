// The form in which a new version of a message is written.

import { fromTemplate, onEnter } from "./dom.js";
import { Tray } from "./tray.js";

/**
 * Returns the `form` and its `tray`, which change `typed` in place.
 * `earlier` returns the messages before it. `onSave` may throw, which keeps the form open with the error.
 */
export function createEditor(typed, app, { takesFiles, earlier, onChange, onSave, onEscape, onCancel }) {
  const form = fromTemplate("editor");
  const [field, problem] = [form.querySelector("textarea"), form.querySelector(".error")];
  const tray = new Tray(typed, app, { earlier, onChange });
  form.prepend(tray.node);
  form.attach.hidden = !takesFiles;
  form.attach.onclick = () => tray.choose();
  field.value = typed.content;
  if (takesFiles) {
    form.onpaste = (event) => tray.paste(event);
    form.ondrop = (event) => tray.drop(event);
  }
  field.oninput = () => {
    typed.content = field.value;
    problem.textContent = "";
    onChange();
  };
  onEnter(field, () => form.requestSubmit());
  form.cancel.onclick = onCancel;
  form.onkeydown = (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.stopPropagation();
    problem.textContent = "";
    if (!event.repeat) onEscape();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    try {
      if (!typed.content.trim() && !typed.attachments.length) throw new Error("Write something, or cancel.");
      tray.check();
      onSave();
    } catch (error) {
      problem.textContent = error.message;
    }
  };
  tray.price();
  return { form, tray };
}
