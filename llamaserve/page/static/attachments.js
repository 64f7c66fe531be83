// Turns a file into what a model can read: text, or a picture.

import { number, readFile } from "./dom.js";

const MOST_MIB = 20; // in base64, this still fits the server's usual limit on a body
const MOST_CHARACTERS = 2_000_000;
const PICTURE_NAME = /\.(png|jpe?g|webp|gif|bmp|avif|hei[cf])$/i;

/** Resolves to `kind`, `data` and any `note`. An error says why the file can't be used. */
export async function readAttachment(file, server) {
  if (file.size > MOST_MIB * 2 ** 20) {
    throw new Error(`It is too large: ${number(file.size / 2 ** 20)} MiB, and the limit is ${MOST_MIB} MiB.`);
  }
  const start = await readFile(file.slice(0, 5));
  if (!file.size) throw new Error("It is empty.");
  if (start === "%PDF-" || file.type === "application/pdf") return readPdf(file, server);
  if (PICTURE_NAME.test(file.name) || /^image\/(?!svg)/.test(file.type)) {
    return { kind: "picture", data: (await server.post("page/picture", { data: await base64(file) })).url };
  }
  return readText(file);
}

async function readPdf(file, server) {
  const { text, pages, pages_without_text: blank } = await server.post("page/pdf", { data: await base64(file) });
  return { kind: "text", data: text, ...(blank && { note: `Pages with no text, left out: ${blank} of ${pages}.` }) };
}

async function readText(file) {
  const text = await readFile(file);
  if (text.includes("\0")) {
    throw new Error("It is a binary file, or text that is not UTF-8. Attach text, code, a PDF or a picture.");
  }
  if (text.length > MOST_CHARACTERS) {
    throw new Error(`It is too large: it has more than ${number(MOST_CHARACTERS)} characters. Attach a part of it.`);
  }
  const lost = text.split("\ufffd").length - 1;
  if (lost > text.length / 10) throw new Error("It is not UTF-8 text. If it is text, save it as UTF-8.");
  const note = `Unreadable characters: ${number(lost)}. If the file is not UTF-8, save it as that.`;
  return { kind: "text", data: text.replace(/\r\n?/g, "\n"), ...(lost && { note }) };
}

async function base64(file) {
  const url = await readFile(file, "readAsDataURL");
  return url.slice(url.lastIndexOf(",") + 1);
}
