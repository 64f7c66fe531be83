// The dialogs in which the user chooses a document's pages, or a text file's encoding.

import { readDocument } from "./attachments.js";
import { ask, byId, debounced, number } from "./dom.js";
import { toRanges } from "./pages.js";

const PAUSE_MS = 300;
const PREVIEW_LINES = 12;
const PREVIEW_WIDTH = 200; // characters

let choosing = Promise.resolve();

/** Runs one choice after the other. A dialog opens only once it has its content, and two files must not share it. */
export function inTurn(choose) {
  const chosen = choosing.then(choose);
  choosing = chosen.catch(() => {});
  return chosen;
}

/** Says how many of the pages fit, as in "12 of 300 pages fit." */
export function describeFit(fitting, { numbers, unit }) {
  if (!fitting) return `Not even its first ${unit} fits.`;
  return `${number(fitting)} of ${number(numbers.length)} ${unit}s ${fitting === 1 ? "fits" : "fit"}.`;
}

/** Resolves to the numbers of the chosen pages, or to null. It offers those that fit in `room` tokens. */
export async function pickPages(pages, room, app) {
  const dialog = byId("page-picker");
  const [field, status] = [dialog.querySelector("input"), dialog.querySelector("[role=status]")];
  const fitting = await pages.fitting(room, app);
  const showCost = async () => {
    const typed = field.value;
    const cost = await describeCost(() => pages.cost(pages.parse(typed), app), room);
    if (typed === field.value) Object.assign(status, cost);
  };
  const showCostSoon = debounced(showCost, PAUSE_MS);
  field.oninput = () => {
    field.setCustomValidity(errorOf(() => pages.parse(field.value)));
    showCostSoon();
  };
  dialog.querySelector("h2").textContent = pages.name;
  dialog.querySelector("label span").textContent = pages.unit === "page" ? "Pages to send" : "Lines to send";
  dialog.querySelector(".hint").textContent = `${describeFit(fitting, pages)} You may write 1-12, 15.`;
  field.value = toRanges(pages.numbers.slice(0, fitting || 1));
  field.setCustomValidity("");
  await showCost();
  return (await ask(dialog)) ? pages.parse(field.value) : null;
}

/** Resolves to the document as `readDocument` gives it in the chosen encoding, or to null. */
export async function pickEncoding(file, server) {
  const dialog = byId("encoding-picker");
  const [list, preview, problem, save] = ["select", "pre", ".error", ".primary"].map((it) => dialog.querySelector(it));
  let read = null;
  list.onchange = async () => {
    const encoding = list.value;
    save.disabled = true;
    const outcome = await readDocument(file, server, encoding).catch((error) => error);
    if (encoding !== list.value) return;
    read = outcome instanceof Error ? null : outcome;
    preview.textContent = read ? tellingLines(read.text) : "";
    const isWrong = outcome.code === "wrong_encoding";
    problem.textContent = isWrong ? "The file is not in this encoding." : (outcome.message ?? "");
    save.disabled = !read;
  };
  dialog.querySelector("h2").textContent = file.name;
  await list.onchange();
  return (await ask(dialog)) ? read : null;
}

async function describeCost(count, room) {
  try {
    const { tokens, refusal } = await count();
    if (refusal) throw new Error(refusal);
    const excess = tokens > room ? `, and there is room for ${number(Math.max(room, 0))}` : "";
    return { textContent: `${number(tokens)} tokens${excess}`, className: excess && "warning" };
  } catch (error) {
    return { textContent: error.message, className: "error" };
  }
}

function errorOf(action) {
  try {
    action();
    return "";
  } catch (error) {
    return error.message;
  }
}

/** Returns the first lines that differ between encodings, each from a little before the first place where it does. */
function tellingLines(text) {
  const lines = text.split("\n").filter((line) => /[^\0-\x7f]/.test(line)).slice(0, PREVIEW_LINES);
  const starts = lines.map((line) => Math.max(0, line.search(/[^\0-\x7f]/) - PREVIEW_WIDTH / 2));
  return lines.map((line, index) => line.slice(starts[index], starts[index] + PREVIEW_WIDTH)).join("\n");
}
