// Small values that outlive the page. A browser may refuse to keep them, and the page works without.

const PREFIX = "llamaserve.v1.";

export function recall(name) {
  try {
    return sessionStorage.getItem(PREFIX + name) ?? localStorage.getItem(PREFIX + name) ?? "";
  } catch {
    return "";
  }
}

export function remember(name, value, { thisTabOnly = false } = {}) {
  try {
    (thisTabOnly ? localStorage : sessionStorage).removeItem(PREFIX + name);
    (thisTabOnly ? sessionStorage : localStorage).setItem(PREFIX + name, value);
  } catch (error) {
    console.warn(`The browser did not keep the ${name}.`, error);
  }
}
