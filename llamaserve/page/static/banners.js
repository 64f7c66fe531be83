// The notices above the chat. Each has a cause, and goes when that does.

import { byId, fromTemplate } from "./dom.js";

const NEWS_MS = 10_000;
const banners = new Map();

/** An `action` is the `label` of a button, and the function that it runs (`run`). */
export function showBanner(cause, text, action) {
  if (!action && banners.get(cause)?.firstElementChild.textContent === text) return;
  clearBanner(cause);
  const banner = fromTemplate("banner");
  const [message, act, dismiss] = banner.children;
  message.textContent = text;
  Object.assign(act, { hidden: !action, textContent: action?.label, onclick: action?.run });
  dismiss.onclick = () => clearBanner(cause);
  banners.set(cause, banner);
  byId("banners").append(banner);
}

/** Shows a notice that has no lasting cause, and removes it after a while. */
export function showNews(subject, text) {
  clearBanner(subject);
  showBanner(subject, text);
  const banner = banners.get(subject);
  setTimeout(() => banners.get(subject) === banner && clearBanner(subject), NEWS_MS);
}

export function clearBanner(cause) {
  banners.get(cause)?.remove();
  banners.delete(cause);
}
