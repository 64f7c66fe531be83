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
  forget(name);
  attempt(() => (thisTabOnly ? sessionStorage : localStorage).setItem(PREFIX + name, value));
}

/** Stores a value for this tab's reloads, and as the latest for new tabs. Returns whether this tab's was kept. */
export function rememberTwice(name, value) {
  attempt(() => localStorage.setItem(PREFIX + name, value));
  return attempt(() => sessionStorage.setItem(PREFIX + name, value));
}

export function forget(name) {
  attempt(() => [sessionStorage, localStorage].forEach((storage) => storage.removeItem(PREFIX + name)));
}

function attempt(change) {
  try {
    change();
    return true;
  } catch (error) {
    console.warn("The browser did not keep a value.", error);
    return false;
  }
}
