// The few ways in which the page's parts touch the browser.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export const element = (tag, properties = {}) => Object.assign(document.createElement(tag), properties);

/** Shows a dialog and tells whether it was closed with its "save" button. */
export function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "save"), { once: true });
  });
}

export function showBanner(text) {
  const banner = byId("banner");
  banner.firstElementChild.textContent = text;
  banner.lastElementChild.onclick = () => (banner.hidden = true);
  banner.hidden = false;
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function copy(text, button) {
  // navigator.clipboard is missing over plain HTTP, which is how a phone reaches the page.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  document.removeEventListener("copy", fill);
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

/** Calls `action` on Enter. Shift+Enter, a touch keyboard and an input method keep the key for themselves. */
export function onEnter(field, action) {
  field.addEventListener("keydown", (event) => {
    const touch = matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || touch) return;
    event.preventDefault();
    action();
  });
}
