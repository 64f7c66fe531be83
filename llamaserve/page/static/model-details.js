// What `llamaserve show` knows of a model: its purpose and fit, its memory plan as bars, and its settings.

import { element, formatSize, number } from "./dom.js";

/** Fills the lines under a model's name. Only a model that is not on disk has a `speed`, in tokens a second. */
export function drawAbout(row, { description, facts, fit, kind, speed, notes = [] }) {
  const part = (name) => row.querySelector(`.${name}`);
  const verb = (kind ?? "chat") === "chat" ? "writes" : "reads";
  const estimate = speed && `Estimate: it ${verb} about ${number(speed)} tokens a second.`;
  part("description").textContent = description ?? "";
  part("summary").textContent = facts.filter(Boolean).join(" · ");
  Object.assign(part("fit"), { textContent: fit?.text ?? "", className: `fit ${fit?.level ?? ""}` });
  part("caveats").textContent = [estimate, ...notes].filter(Boolean).join(" ");
}

export function drawDetails(root, { memories, settings, end_markers: markers, warnings }) {
  root.hidden = !settings;
  if (!settings) return;
  root.lastElementChild.replaceChildren(
    ...warnings.map((textContent) => element("p", { className: "warning", textContent })),
    ...memories.map(figure),
    table(["Setting", "Value", "Source"], settings),
    ...(markers.length ? [table(["End marker", "Source"], markers)] : []),
  );
}

function figure({ name, holds, room, parts }) {
  const used = Object.values(parts).reduce((sum, bytes) => sum + bytes, 0);
  const caption = `${name}: ${holds}, ${formatSize(used)} of the ${formatSize(room)} that it may use`;
  const [bar, legend] = [element("div", { className: "bar", ariaHidden: true }), element("ul")];
  for (const [part, bytes] of Object.entries(parts).filter(([, bytes]) => bytes)) {
    const [segment, entry] = [element("span"), element("li", { textContent: `${part} ${formatSize(bytes)}` })];
    segment.dataset.part = entry.dataset.part = part;
    segment.style.width = `${(100 * bytes) / Math.max(room, used)}%`;
    bar.append(segment);
    legend.append(entry);
  }
  return wrap("figure", [element("figcaption", { textContent: caption }), bar, legend]);
}

function table(headings, rows) {
  const row = (tag, cells) => wrap("tr", cells.map((textContent) => element(tag, { textContent })));
  return wrap("table", [row("th", headings), ...rows.map((cells) => row("td", cells))]);
}

function wrap(tag, children) {
  const parent = element(tag);
  parent.append(...children);
  return parent;
}
