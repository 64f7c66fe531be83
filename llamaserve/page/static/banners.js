// The notices above the chat. Each has a cause, and goes when that does.

import { byId, fromTemplate } from "./dom.js";

const NEWS_MS = 10_000;
const banners = new Map();

export function showBanner(cause, text) {
  if (banners.get(cause)?.firstElementChild.textContent === text) return;
  clearBanner(cause);
  const banner = fromTemplate("banner");
  banner.firstElementChild.textContent = text;
  banner.lastElementChild.onclick = () => clearBanner(cause);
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
