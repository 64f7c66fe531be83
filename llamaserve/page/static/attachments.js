// Has the server turn a file into what a model can read: text, or pictures.

import { number, readFile } from "./dom.js";

const MOST_MIB = 20; // in base64, this still fits the server's usual limit on a body
const PICTURE_NAME = /\.(png|jpe?g|webp|gif|bmp|avif|hei[cf])$/i;

export const isPicture = (file) => PICTURE_NAME.test(file.name) || /^image\/(?!svg)/.test(file.type);

/** Resolves to a data URL. Here and below, an error says why the file can't be used. */
export async function readPicture(file, server) {
  return (await server.post("page/picture", { data: await base64(file) })).url;
}

/** Resolves to the document's `text`, the numbers of its `scans`, and a `note` on what the text lacks. */
export async function readDocument(file, server, encoding) {
  const { text, scans, left_out: leftOut } = await server.post("page/document", { data: await base64(file), encoding });
  return { text, scans, note: leftOut.length ? `Left out: ${leftOut.join(" and ")}.` : "" };
}

/** Resolves to a data URL for each of the numbered pages of a PDF. */
export async function readScans(file, server, pages) {
  return pages.length ? (await server.post("page/scans", { data: await base64(file), pages })).urls : [];
}

async function base64(file) {
  if (file.size > MOST_MIB * 2 ** 20) {
    throw new Error(`It is too large: ${number(file.size / 2 ** 20)} MiB, and the limit is ${MOST_MIB} MiB.`);
  }
  const url = await readFile(file, "readAsDataURL");
  if (!file.size) throw new Error("It is empty.");
  return url.slice(url.lastIndexOf(",") + 1);
}
