// Has the server turn a text, code or PDF file into a part of a message, or says why it cannot.

import { ChatError, type Checked, type Part, type Sessions } from "warmchat-client";
import { count } from "../../ui/words";

const MOST_CHARACTERS_PER_TOKEN = 16; // far above any real text's, so that a text beyond it need not be checked
const ROOM_TO_ANSWER = 256; // tokens

const tooLong = (why: string) => new Error(`it is too long for this model: ${why}`);

export interface Reading {
  sessions: Sessions;
  fileBytes: number;
  context: number;
  signal: AbortSignal;
}

export async function readDocument(file: File, { sessions, fileBytes, context, signal }: Reading): Promise<Part> {
  if (file.size > fileBytes) throw new Error(`it is over ${count(fileBytes)} bytes (--max-file): split it`);
  // Read it first, as a failure in the upload would look like a server that is down.
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error("the browser cannot open it: if it is a folder, attach the files in it");
  });
  const part = await sessions.readDocument(new Blob([bytes]), file.name, { signal }).catch((error) => {
    throw error instanceof ChatError && error.code === "invalid" ? new Error(error.message) : error;
  });
  if (part.text.length <= context * MOST_CHARACTERS_PER_TOKEN) return part;
  throw tooLong(`it reads at most ${count(context)} tokens, which is far less`);
}

/** `checking` is the server's check of a message with the file, and with whatever else is attached. */
export async function requireFit(checking: Promise<Checked>): Promise<void> {
  const checked = await checking.catch((error) => {
    const code = error instanceof ChatError && error.code;
    // The chat was left during the upload. Keep the file: the server still refuses it when it is sent, if it must.
    if (code === "closed") return undefined;
    throw code === "context_overflow" ? tooLong(error.message) : error;
  });
  const { prompt_tokens: tokens, context } = checked ?? {};
  if (!tokens || !context || context - tokens >= Math.min(ROOM_TO_ANSWER, context / 8)) return;
  throw tooLong(`the message would take ${count(tokens)} of its ${count(context)} tokens, and leave no room to answer`);
}
