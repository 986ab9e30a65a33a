import { type Chat, ChatError, connect, type Options, randomId, type SentMessage } from "warmchat-client";
import type { Account } from "./account";

const FORMAT = "warmchat.chat";
const VERSION = 1;
const BATCH = 200;
const ROOT = "root";

type Entry = SentMessage & { id: string; parent: string; options?: Options };

interface Saved {
  title?: string;
  head: string;
  messages: Entry[];
}

export async function exportChat({ sessions }: Account, id: string): Promise<void> {
  const { title, model, head, messages } = await sessions.get(id);
  const text = JSON.stringify({ format: FORMAT, version: VERSION, title, model, head, messages }, null, 2);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  link.download = `${title.replace(/[^\p{L}\p{N}]+/gu, "-").replace(/^-|-$/g, "") || "chat"}.json`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** An export of this page, or a list of messages in OpenAI's shape, bare or under `messages`. */
function parse(bytes: ArrayBuffer): Saved {
  let file: Partial<Saved> & { format?: unknown; version?: unknown };
  try {
    file = JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(bytes)) ?? {};
  } catch (error) {
    throw new Error(`it is not JSON in UTF-8 (${(error as Error).message})`);
  }
  if (file.format === FORMAT && file.version !== VERSION) {
    throw new Error(
      `it is in format ${JSON.stringify(file.version)}, and this version of warmchat reads format ${VERSION}`,
    );
  }
  const listed: unknown = Array.isArray(file) ? file : file.messages;
  if (!Array.isArray(listed) || !listed.length) throw new Error("it holds no list of messages");
  const isTree = listed.some((entry) => entry?.parent !== undefined || entry?.parentId !== undefined);
  const seen = new Set([ROOT]);
  const messages = listed.map((entry, index): Entry => {
    if (typeof entry?.role !== "string") throw new Error(`message ${index + 1} has no role`);
    const { role, content, reasoning, tool_calls, tool_call_id, ephemeral, inline, metadata } = entry;
    const id = isTree ? entry.id : String(index);
    const parent = isTree ? (entry.parent ?? entry.parentId ?? ROOT) : index ? String(index - 1) : ROOT;
    if (!id && id !== 0) throw new Error(`message ${index + 1} has no id`);
    if (!seen.has(parent)) throw new Error(`the parent of message ${index + 1} is not among those before it`);
    if (seen.has(id)) throw new Error(`message ${index + 1} has the id of an earlier one`);
    seen.add(id);
    const { tools, template_args, soft_prompt } = entry.options ?? {};
    const options =
      (tools ?? template_args ?? soft_prompt) === undefined ? undefined : { tools, template_args, soft_prompt };
    return { id, parent, role, content, reasoning, tool_calls, tool_call_id, ephemeral, inline, metadata, options };
  });
  const head = isTree && file.head !== ROOT && seen.has(file.head ?? "") ? file.head : messages.at(-1)?.id;
  return { title: typeof file.title === "string" ? file.title : undefined, head: head ?? ROOT, messages };
}

/** Runs of messages that each follow the one before, small enough for one frame. Only a run's first has options. */
function* runs(messages: Entry[], frameBytes: number): Generator<Entry[]> {
  let run: Entry[] = [];
  let size = 0;
  for (const message of messages) {
    const own = 3 * JSON.stringify(message).length;
    const isFull = run.length === BATCH || size + own > frameBytes / 2;
    if (run.length && (message.parent !== run.at(-1)?.id || message.options || isFull)) {
      yield run;
      [run, size] = [[], 0];
    }
    run.push(message);
    size += own;
  }
  yield run;
}

/** A run's options are stored on its first new message. Versions with the same text are one, so it may have none. */
function optionsOf(chat: Chat, [first, ...rest]: Entry[], parent = ROOT): Options | undefined {
  const body = (message: SentMessage | undefined) =>
    JSON.stringify([message?.role, message?.content, message?.reasoning, message?.tool_calls, message?.tool_call_id]);
  if (!first?.options || rest.length) return first?.options;
  return chat.children(parent).some((id) => body(chat.messages.get(id)) === body(first)) ? undefined : first.options;
}

async function store(chat: Chat, run: Entry[], parent: string | undefined, first: number): Promise<string[]> {
  try {
    const messages = run.map(({ options, ...message }) => message);
    const last = await (
      await chat.send(messages, { parent, options: optionsOf(chat, run, parent), reply: false })
    ).result();
    return chat
      .history(last.id)
      .slice(-run.length)
      .map((message) => message.id);
  } catch (error) {
    if (!(error instanceof ChatError)) throw error;
    if (error.code !== "rate_limited") {
      throw new Error(
        error.message.replace(/^messages\.(\d+)\.?/, (_, index) => `message ${first + Number(index) + 1}, `),
      );
    }
    await new Promise((resolve) => setTimeout(resolve, 500));
    return store(chat, run, parent, first);
  }
}

/** Makes a new session with all the file's branches, or none at all. Returns its id. */
export async function importChat({ url, token, sessions }: Account, file: File): Promise<string> {
  const { title, head, messages } = parse(await file.arrayBuffer());
  const chat = await connect(url, { session: randomId(), token });
  try {
    const ids = new Map([[ROOT, ROOT]]);
    const add = async (run: Entry[]) => {
      const stored = await store(chat, run, ids.get(run[0]?.parent ?? ROOT), ids.size - 1);
      for (const [index, { id }] of run.entries()) ids.set(id, stored[index] ?? ROOT);
    };
    for (const run of runs(messages, chat.limits.frame_bytes)) await add(run);
    // Sending a message again stores nothing, and makes it the head.
    if (chat.head !== ids.get(head)) await add(messages.filter((message) => message.id === head));
    if (title) await sessions.rename(chat.session, [...title].slice(0, 200).join(""));
    return chat.session;
  } catch (error) {
    await sessions.delete(chat.session).catch(() => {});
    throw error;
  } finally {
    chat.close();
  }
}
