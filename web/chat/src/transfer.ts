import { type Chat, ChatError, connect, type Options, randomId, type SentMessage } from "warmchat-client";
import type { Account } from "./account";

const FORMAT = "warmchat.chat";
const VERSION = 1;
const BATCH = 200;
const ROOT = "root";

type Metadata = Record<string, unknown>;
type Entry = SentMessage & { id: string; parent: string; options?: Options; summary?: string; erased?: boolean };

interface Saved {
  title?: string;
  metadata?: Metadata;
  head: string;
  messages: Entry[];
}

export async function exportChat({ sessions }: Account, id: string): Promise<void> {
  const { title, metadata, model, head, messages } = await sessions.get(id);
  const text = JSON.stringify({ format: FORMAT, version: VERSION, title, metadata, model, head, messages }, null, 2);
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
  const isExport = file.format === FORMAT;
  if (isExport && file.version !== VERSION) {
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
    const { model, tools, template_args, soft_prompt } = entry.options ?? {};
    const held = { model, tools, template_args, soft_prompt };
    const options = Object.values(held).some((value) => value !== undefined) ? held : undefined;
    const sent = { role, content, reasoning, tool_calls, tool_call_id, ephemeral, inline, metadata };
    // Other programs use these two names for other things.
    return { id, parent, ...sent, options, ...(isExport && { summary: entry.summary, erased: entry.erased }) };
  });
  const head = isTree && file.head !== ROOT && seen.has(file.head ?? "") ? file.head : messages.at(-1)?.id;
  const title = typeof file.title === "string" ? file.title : undefined;
  return { title, metadata: isExport ? file.metadata : undefined, head: head ?? ROOT, messages };
}

/** The versions of a message that have the same text as another version. */
function lookalikes(messages: Entry[]): Set<Entry> {
  const groups = new Map<string, Entry[]>();
  for (const message of messages) {
    const key = JSON.stringify([message.parent, message.role, message.content || ""]);
    groups.set(key, [...(groups.get(key) ?? []), message]);
  }
  return new Set([...groups.values()].filter((group) => group.length > 1).flat());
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

/** Returns the ids that the server gave. A held model that it cannot offer is added to `missingModels`. */
async function store(
  chat: Chat,
  run: Entry[],
  parent: string | undefined,
  first: number,
  missingModels: Set<string>,
): Promise<string[]> {
  const held = run[0]?.options;
  const isMissing = missingModels.has(held?.model ?? "");
  try {
    const messages = run.map(({ options, ...message }) => message);
    const options = isMissing ? { ...held, model: "", soft_prompt: undefined } : held;
    const last = await (await chat.send(messages, { parent, options, reply: false })).result();
    return chat
      .history(last.id)
      .slice(-run.length)
      .map((message) => message.id);
  } catch (error) {
    if (!(error instanceof ChatError)) throw error;
    if (error.field === "options.model" && held?.model && !isMissing) missingModels.add(held.model);
    else if (error.code === "rate_limited") await new Promise((resolve) => setTimeout(resolve, 500));
    else {
      throw new Error(
        error.message.replace(/^messages\.(\d+)\.?/, (_, index) => `message ${first + Number(index) + 1}, `),
      );
    }
    return store(chat, run, parent, first, missingModels);
  }
}

/** Makes a new session with all the file's branches, or none at all. */
export async function importChat({ url, token, sessions }: Account, file: File) {
  const { title, metadata, head, messages } = parse(await file.arrayBuffer());
  const chat = await connect(url, { session: randomId(), token });
  const { session } = chat;
  try {
    const [ids, missingModels] = [new Map([[ROOT, ROOT]]), new Set<string>()];
    const storedId = (id: string) => ids.get(id) ?? ROOT;
    const add = async (run: Entry[]) => {
      const stored = await store(chat, run, storedId(run[0]?.parent ?? ROOT), ids.size - 1, missingModels);
      for (const [index, { id }] of run.entries()) ids.set(id, stored[index] ?? ROOT);
    };
    // The server would merge equal versions, so each is sent with metadata of its own, which is replaced below.
    const alike = lookalikes(messages);
    const distinct = messages.map((each, place) => (alike.has(each) ? { ...each, metadata: { place } } : each));
    for (const run of runs(distinct, chat.limits.frame_bytes)) await add(run);
    // Sending a message again stores nothing, and makes it the head.
    if (chat.head !== storedId(head)) await add(distinct.filter((message) => message.id === head));
    for (const each of alike)
      await sessions.updateMessage(session, storedId(each.id), { metadata: each.metadata ?? {} });
    // Erasing a message removes the summaries that cover it, and setting one removes later ones. Hence this order.
    for (const { id, erased } of messages) if (erased) await sessions.erase(session, storedId(id));
    for (const { id, summary } of messages)
      if (summary) await sessions.updateMessage(session, storedId(id), { summary });
    if (metadata) await sessions.setMetadata(session, metadata);
    if (title) await sessions.rename(session, [...title].slice(0, 200).join(""));
    return { session, missingModels: [...missingModels] };
  } catch (error) {
    await sessions.delete(session).catch(() => {});
    throw error;
  } finally {
    chat.close();
  }
}
