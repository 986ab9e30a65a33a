import { type Chat, ChatError, type Message, type SentMessage, textOf } from "warmchat-client";
import type { Question } from "./port";
import type { Page } from "./stored";

const CUT = "\n\n[The rest is left out.]";
const BYTES_PER_TOKEN = 3.5; // in English; a page that turns out denser is cut again
const CONTEXT_SHARE = 0.6;
const SHORTEST = 100;

function introduction(chat: Chat, { title, text, isSelection }: Page, length: number): SentMessage {
  const what = isSelection ? "a passage from the web page" : "the web page";
  const shown = length < text.length ? text.slice(0, length) + CUT : text;
  const content = `Answer questions about ${what} "${title}". Its text follows.\n\n${shown}`;
  return { role: chat.fixedSystem ? "user" : "system", content };
}

function likelyFit(chat: Chat, { text }: Page): number {
  const density = new TextEncoder().encode(text).length / text.length;
  return Math.min(text.length, Math.floor((chat.limits.context * CONTEXT_SHARE * BYTES_PER_TOKEN) / density));
}

/** Once only, and not with each key of the first question, as every frame would hold the whole page. */
export function preparePage(chat: Chat, page: Page): void {
  chat.prepare([introduction(chat, page, likelyFit(chat, page)), { role: "user", content: "?" }]);
}

export const isCut = (first: Message | undefined) => first !== undefined && textOf(first).endsWith(CUT);

/** The page goes with the first question only. It is the system message, which trimming never drops. */
export async function ask(chat: Chat, page: Page | undefined, { turn, text }: Question, signal: AbortSignal) {
  if (chat.history().some((message) => message.turn === turn)) return;
  const send = (...before: SentMessage[]) =>
    chat.send([...before, { role: "user", content: text }], { turn, interrupt: true, signal });
  if (!page || chat.messages.size) return send();
  for (let length = likelyFit(chat, page); ; length = Math.floor(length * CONTEXT_SHARE)) {
    try {
      return await send(introduction(chat, page, length));
    } catch (error) {
      if (!(error instanceof ChatError && error.code === "context_overflow") || length < SHORTEST) throw error;
    }
  }
}
