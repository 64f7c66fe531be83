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

/** Like replaceChildren, but a node that stays keeps its focus and selection. */
export function showOnly(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** A function that runs `action` once it has not been called for a while. */
export function debounced(action, ms) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, ms);
  };
}

export const hasMouse = () => matchMedia("(pointer: fine)").matches;

const WHOLE = new Intl.NumberFormat(undefined, { maximumFractionDigits: 0 });
const TENTHS = new Intl.NumberFormat(undefined, { maximumFractionDigits: 1 });
export const number = (value) => (value < 100 ? TENTHS : WHOLE).format(value);

export function formatSize(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(power === 3 ? TENTHS : WHOLE).format(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** Reads a file as text (by its byte order mark, else as UTF-8), or as a data URL. */
export function readFile(file, method = "readAsText") {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("It can't be read. It may be a folder, or have moved."));
    reader[method](file);
  });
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
