import { ChatError } from "./errors.js";
import type { FilePart, ImagePart, Message, SentMessage, SoftTable, TextPart } from "./protocol.js";

export type Part = TextPart | ImagePart | FilePart;

const SIGNATURES = { "\x89PNG": "image/png", "\xff\xd8": "image/jpeg", GIF8: "image/gif", RIFF: "image/webp" };
const CHUNK = 8192; // a call takes only so many arguments

/** A message's text, whether its content is a string or a list of parts. */
export function textOf({ content }: { content: string | Part[] }): string {
  return typeof content === "string" ? content : content.map((part) => ("text" in part ? part.text : "")).join("");
}

/** The data URLs of a message's images. */
export function imagesOf({ content }: Pick<Message, "content">): string[] {
  return typeof content === "string" ? [] : content.flatMap((part) => ("image_url" in part ? part.image_url.url : []));
}

/** One character for each byte, as `btoa` takes them. */
function binaryString(buffer: ArrayBuffer): string {
  const bytes = new Uint8Array(buffer);
  let binary = "";
  for (let start = 0; start < bytes.length; start += CHUNK) {
    binary += String.fromCharCode(...bytes.subarray(start, start + CHUNK));
  }
  return binary;
}

/** A part of a message's content, from a PNG, JPEG, WebP or GIF file. */
export async function imagePart(image: Blob | BufferSource): Promise<ImagePart> {
  const binary = binaryString(await new Blob([image]).arrayBuffer());
  const type = Object.entries(SIGNATURES).find(([start]) => binary.startsWith(start))?.[1];
  return { type: "image_url", image_url: { url: `data:${type ?? "application/octet-stream"};base64,${btoa(binary)}` } };
}

/** A part of a message's content, from a PDF or a text file. The server reads its text. */
export async function filePart(
  file: Blob | BufferSource,
  name = file instanceof File ? file.name : "",
): Promise<FilePart> {
  const data = btoa(binaryString(await new Blob([file]).arrayBuffer()));
  return { type: "file", file: { file_data: `data:application/octet-stream;base64,${data}`, filename: name } };
}

/** A value for the option `soft_prompt`, from rows of embeddings. */
export function softTable(rows: readonly ArrayLike<number>[]): SoftTable {
  const width = rows[0]?.length;
  if (!width || rows.some((row) => row.length !== width)) {
    throw new ChatError("invalid", "expected one or more rows of one width", { field: "options.soft_prompt" });
  }
  const table = new DataView(new ArrayBuffer(4 * rows.length * width));
  for (const [index, value] of rows.flatMap((row) => Array.from(row)).entries())
    table.setFloat32(4 * index, value, true);
  return { shape: [rows.length, width], data: btoa(binaryString(table.buffer)) };
}

/** The message that answers one of a reply's `toolCalls`. A result that is not a string goes as JSON. */
export function toolResult(call: { id: string }, result: unknown): SentMessage {
  const content = typeof result === "string" ? result : JSON.stringify(result ?? null);
  return { role: "tool", tool_call_id: call.id, content };
}
