// A page's text goes to the model as the system message, which trimming never drops. It is sent again only if the page
// has changed.

import { type Chat, ChatError, type Message, type SentMessage } from "warmchat-client";
import { modelOption } from "../../ui/models";
import type { Question } from "./port";
import type { Page } from "./stored";

const CUT = "\n\n[The rest is left out.]";
const BYTES_PER_TOKEN = 3.5; // in English; a page that turns out denser is cut again
const CONTEXT_SHARE = 0.6;
const SHORTEST = 100;

/** The metadata of a message that holds a page. */
type Sent = { page: string; length: number; model: string };

export const holdsPage = (message: Message) => message.metadata?.page !== undefined;

/** What the model has of this text, unless that has yet to be sent. */
function lastSent(chat: Chat, page: Page, model: string): Sent | undefined {
  const sent = chat.history().findLast(holdsPage)?.metadata as Sent | undefined;
  return sent?.page === page.id && (sent.model === model || sent.length === likelyFit(chat, page, model))
    ? sent
    : undefined;
}

function introduction(chat: Chat, page: Page, model: string, length: number): SentMessage {
  const what = page.isSelection ? "a passage from the web page" : "the web page";
  const shown = page.text.slice(0, length) + (length < page.length ? CUT : "");
  const content = `Answer questions about ${what} "${page.title}". Its text follows.\n\n${shown}`;
  const metadata: Sent = { page: page.id, length, model };
  return { role: chat.fixedSystem ? "user" : "system", content, metadata };
}

function likelyFit(chat: Chat, { text }: Page, model: string): number {
  const context = chat.models.find(({ name }) => name === model)?.context ?? chat.limits.context;
  const density = new TextEncoder().encode(text).length / text.length;
  return Math.min(text.length, Math.floor((context * CONTEXT_SHARE * BYTES_PER_TOKEN) / density));
}

/** How many of the page's characters the model gets. */
export function lengthRead(chat: Chat, page: Page, model: string): number {
  return lastSent(chat, page, model)?.length ?? likelyFit(chat, page, model);
}

/** A page that has yet to be sent is read ahead alone, as otherwise every key would send it again. */
export function prepare(chat: Chat, page: Page | undefined, model: string, typed: string | undefined): void {
  const options = modelOption(chat, model);
  if (page && !lastSent(chat, page, model)) {
    const first = introduction(chat, page, model, likelyFit(chat, page, model));
    if (typed === undefined) chat.prepare([first, { role: "user", content: "?" }], { options });
  } else if (typed !== undefined) {
    chat.prepare(typed, { options });
  }
}

export async function ask(chat: Chat, page: Page | undefined, model: string, question: Question, signal: AbortSignal) {
  const { turn, text } = question;
  if (chat.history().some((message) => message.turn === turn)) return;
  const fields = { turn, options: modelOption(chat, model), interrupt: true, signal };
  const send = (...before: SentMessage[]) => chat.send([...before, { role: "user", content: text }], fields);
  if (!page || lastSent(chat, page, model)) return send();
  for (let length = likelyFit(chat, page, model); ; length = Math.floor(length * CONTEXT_SHARE)) {
    try {
      return await send(introduction(chat, page, model, length));
    } catch (error) {
      if (!(error instanceof ChatError && error.code === "context_overflow") || length < SHORTEST) throw error;
    }
  }
}
