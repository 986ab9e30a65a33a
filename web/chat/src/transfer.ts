import { ChatError, randomId } from "warmchat-client";
import type { Account } from "./account";

const FORMAT = "warmchat.chat";
const VERSION = 1;
const ROOT = "root";

interface Saved {
  title?: string;
  head?: string;
  messages: unknown[];
}

export async function exportChat({ sessions }: Account, id: string): Promise<void> {
  const { title, metadata, model, created, usage, head, messages } = await sessions.get(id);
  const file = { format: FORMAT, version: VERSION, title, metadata, model, created, usage, head, messages };
  const text = JSON.stringify(file, null, 2);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  link.download = `${title.replace(/[^\p{L}\p{N}]+/gu, "-").replace(/^-|-$/g, "") || "chat"}.json`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function decode(bytes: ArrayBuffer): string {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(bytes);
    // UTF-16 with no byte order mark can pass for UTF-8, with a NUL beside each ASCII character.
    if (!text.includes("\0")) return text;
  } catch {
    // Refused below.
  }
  throw new Error("it is not text in UTF-8. Save it as UTF-8, and import it again");
}

/** Whether this is the answer of `GET /v1/sessions/{id}`, which has no `format` to go by. */
const isStoredSession = ({ head, messages }: Partial<Saved>) =>
  typeof head === "string" && Array.isArray(messages) && messages.every((entry) => Object(entry).turn !== undefined);

/** An export of this page or of the server, or a list of messages in OpenAI's shape, bare or under `messages`. */
function parse(text: string): Saved {
  let file: Partial<Saved> & { format?: unknown; version?: unknown };
  try {
    file = JSON.parse(text) ?? {};
  } catch (error) {
    throw new Error(`it is not JSON (${(error as Error).message})`);
  }
  const isExport = file.format === FORMAT;
  if (isExport && file.version !== VERSION) {
    throw new Error(
      `it is in format ${JSON.stringify(file.version)}, and this version of warmchat reads format ${VERSION}`,
    );
  }
  const listed: unknown = Array.isArray(file) ? file : file.messages;
  if (!Array.isArray(listed) || !listed.length) throw new Error("it holds no list of messages");
  if (isExport || isStoredSession(file)) return { ...file, messages: listed };
  const isTree = listed.some((entry) => entry?.parent !== undefined || entry?.parentId !== undefined);
  // Another program's ids may not be valid here, so each message is named by its place.
  const ids = new Map([[ROOT, ROOT]]);
  const messages = listed.map((entry, index) => {
    if (typeof entry?.role !== "string") throw new Error(`message ${index + 1} has no role`);
    const { role, content, reasoning, tool_calls, tool_call_id, ephemeral, inline, metadata } = entry;
    const id = isTree ? entry.id : String(index);
    const parent = isTree ? (entry.parent ?? entry.parentId ?? ROOT) : index ? String(index - 1) : ROOT;
    if (!id && id !== 0) throw new Error(`message ${index + 1} has no id`);
    if (!ids.has(parent)) throw new Error(`the parent of message ${index + 1} is not among those before it`);
    if (ids.has(id)) throw new Error(`message ${index + 1} has the id of an earlier one`);
    ids.set(id, String(index));
    const { model, tools, template_args, soft_prompt } = entry.options ?? {};
    const held = { model, tools, template_args, soft_prompt };
    const options = Object.values(held).some((value) => value !== undefined) ? held : undefined;
    const sent = { role, content, reasoning, tool_calls, tool_call_id, ephemeral, inline, metadata };
    return { id: ids.get(id), parent: ids.get(parent), ...sent, options };
  });
  const head = isTree && file.head !== ROOT ? ids.get(file.head ?? "") : undefined;
  const title = typeof file.title === "string" ? [...file.title].slice(0, 200).join("") : undefined;
  return { title, head, messages };
}

/** The server's refusal, in the words of the page. */
function reworded(error: unknown): unknown {
  if (!(error instanceof ChatError) || error.code === "unreachable") return error;
  if (error.code === "forbidden") return new Error("your token is bound to an assistant, so it cannot import chats");
  return new Error(error.message.replace(/^messages\.(\d+)\.?/, (_, index) => `message ${Number(index) + 1}, `));
}

/** Makes a new session with all the file's branches, or none at all. */
export async function importChat({ sessions }: Account, file: File) {
  const saved = parse(decode(await file.arrayBuffer()));
  const { id, missing_models = [] } = await sessions.import(randomId(), saved).catch((error) => {
    throw reworded(error);
  });
  return { session: id, missingModels: missing_models };
}
