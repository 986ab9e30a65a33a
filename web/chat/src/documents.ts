// Turns a text, code or PDF file into a part of a message, or says why it cannot.

import { ChatError, type Checked, type Part } from "warmchat-client";
import { documentPart } from "./content";

const LARGEST_PDF = 100_000_000;
const MOST_CHARACTERS_PER_TOKEN = 16; // far above any real text's, so that a file beyond it need not be sent
const ROOM_TO_ANSWER = 256; // tokens

const count = (value: number) => value.toLocaleString("en");
const tooLong = (file: File, why: string) => new Error(`“${file.name}” is too long for this model: ${why}`);

async function readPdf(file: File, longest: number): Promise<string> {
  if (file.size > LARGEST_PDF) throw new Error(`“${file.name}” is over ${LARGEST_PDF / 1e6} MB, which is too large`);
  const { pdfText } = await import("./pdf");
  const text = await pdfText(await file.arrayBuffer(), longest).catch((error: Error) => {
    const cause = error.name === "PasswordException" ? "it needs a password" : "it is damaged, or is not a PDF";
    throw new Error(`“${file.name}” cannot be read: ${cause}`);
  });
  if (!text) throw new Error(`“${file.name}” has no text. If it is a scan, run text recognition (OCR) on it first`);
  return text;
}

async function readText(file: File, longest: number): Promise<string> {
  const bytes = await file.slice(0, 4 * longest + 4).arrayBuffer();
  let text = "\0";
  try {
    text = new TextDecoder("utf-8", { fatal: true }).decode(bytes, { stream: bytes.byteLength < file.size });
  } catch {
    // Refused below.
  }
  if (text.includes("\0")) throw new Error(`“${file.name}” is not a PDF, an image or text in UTF-8`);
  if (!text.trim()) throw new Error(`“${file.name}” has no text`);
  return text;
}

export async function readDocument(file: File, context: number): Promise<Part> {
  const longest = context * MOST_CHARACTERS_PER_TOKEN;
  const isPdf = file.type === "application/pdf" || (await file.slice(0, 5).text()) === "%PDF-";
  const text = await (isPdf ? readPdf : readText)(file, longest);
  if (text.length > longest) throw tooLong(file, `it reads at most ${count(context)} tokens, which is far less`);
  return documentPart(file.name, text);
}

/** `checking` is the server's check of a message with the file, and with whatever else is attached. */
export async function requireFit(file: File, checking: Promise<Checked>): Promise<void> {
  const { prompt_tokens: tokens, context } = await checking.catch((error) => {
    throw error instanceof ChatError && error.code === "context_overflow" ? tooLong(file, error.message) : error;
  });
  if (!tokens || !context || context - tokens >= Math.min(ROOM_TO_ANSWER, context / 8)) return;
  throw tooLong(
    file,
    `the message would take ${count(tokens)} of its ${count(context)} tokens, and leave no room to answer`,
  );
}
