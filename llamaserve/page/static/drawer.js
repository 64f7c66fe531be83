// On a narrow screen the sidebar is a drawer. While it is open, a scrim takes every tap beside it.

import { byId } from "./dom.js";

export const isDrawerOpen = () => !byId("scrim").hidden;

export function setDrawer(isOpen) {
  if (isOpen === isDrawerOpen()) return;
  byId("scrim").hidden = !isOpen;
  byId("menu").ariaExpanded = document.querySelector("main").inert = isOpen;
  byId(isOpen ? "new-chat" : "menu").focus();
}

export function listenToDrawer() {
  byId("menu").onclick = () => setDrawer(true);
  byId("scrim").onclick = () => setDrawer(false);
  addEventListener("resize", () => byId("menu").checkVisibility() || setDrawer(false));
}
