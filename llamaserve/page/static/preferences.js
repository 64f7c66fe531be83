// Small values that outlive the page. A browser may refuse to keep them, and the page works without.

const PREFIX = "llamaserve.v1.";

export const inTab = area(() => sessionStorage);
export const inBrowser = area(() => localStorage);

export const recall = (name) => inTab.get(name) ?? inBrowser.get(name) ?? "";

export function remember(name, value, { thisTabOnly = false } = {}) {
  (thisTabOnly ? inBrowser : inTab).remove(name);
  (thisTabOnly ? inTab : inBrowser).set(name, value);
}

/** Wraps a Web Storage area, where even naming it may throw. `set` returns whether the value was kept. */
function area(storage) {
  const keys = () => attempt(() => Object.keys(storage()), []);
  return {
    get: (name) => attempt(() => storage().getItem(PREFIX + name), null),
    set: (name, value) => attempt(() => storage().setItem(PREFIX + name, value), false) !== false,
    remove: (name) => attempt(() => storage().removeItem(PREFIX + name)),
    names: (start) => keys().filter((key) => key.startsWith(PREFIX + start)).map((key) => key.slice(PREFIX.length)),
  };
}

function attempt(action, otherwise) {
  try {
    return action();
  } catch (error) {
    console.warn("The browser's storage failed.", error);
    return otherwise;
  }
}
