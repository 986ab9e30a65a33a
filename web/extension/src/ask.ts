// A page's text goes to the model once, as the system message, which trimming never drops. If the page then changes, each
// question comes with a note of what differs from that copy, and the cache stays warm.
//
// The copy is never swapped for a newer one under the earlier answers, because a small model then repeats those answers.
// A change that is too large for a note starts a new branch, which has the new text and none of the answers.
//
// If the server sets the system prompt, the copy is a user's message, which trimming would drop first. So such a chat is
// never trimmed: when it is full, it too starts a new branch.

import { type Chat, ChatError, type Options, type SentMessage, textOf } from "warmchat-client";
import { modelOption } from "../../ui/models";
import { changeSince } from "./changes";
import { type Excerpt, excerpt, wholeText } from "./excerpt";
import { isChangeNote, type NoteMetadata, type PageMetadata, pageIn } from "./messages";
import type { Question } from "./port";
import type { Page } from "./stored";

const BYTES_PER_TOKEN = 3.5; // in English; a page that turns out denser is cut again
const CONTEXT_SHARE = 0.6;
const LARGEST_SHARE = 0.7; // up to here, a copy is left as it was read ahead
const NOTE_SHARE = 0.25; // of the page's room
const SHORTEST = 100;
const ROOT = "root";

/** The messages that go before a question, and where they go if that is not the head. */
interface Preface {
  messages: SentMessage[];
  parent?: string;
}

const contextOf = (chat: Chat, model: string) =>
  chat.models.find(({ name }) => name === model)?.context ?? chat.limits.context;

const bytesIn = (text: string) => new TextEncoder().encode(text).length;

/** How many characters of text like this page's fill the page's share of the context. */
function likelyRoom(chat: Chat, page: Page, model: string): number {
  const text = wholeText(page.sections);
  const density = bytesIn(text) / text.length;
  return Math.floor((contextOf(chat, model) * CONTEXT_SHARE * BYTES_PER_TOKEN) / density);
}

const lastCopy = (chat: Chat) => chat.history().findLast(pageIn);

/** The room that the model's copy was cut to, unless this model would get more or less of the page. */
function keptRoom(chat: Chat, page: Page, model: string): number | undefined {
  const sent = pageIn(lastCopy(chat));
  const lengthIn = (room: number) => excerpt(page.sections, room).length;
  const fits = sent && (sent.model === model || lengthIn(sent.room) === lengthIn(likelyRoom(chat, page, model)));
  return fits ? sent.room : undefined;
}

/** What the model gets of the page. */
export function excerptRead(chat: Chat, page: Page, model: string): Excerpt {
  return excerpt(page.sections, keptRoom(chat, page, model) ?? likelyRoom(chat, page, model));
}

function newCopy(chat: Chat, page: Page, model: string, room: number): Preface {
  const what = page.isSelection ? "a passage from the web page" : "the web page";
  const opening = `Answer questions about ${what} "${page.title}". Its text follows.\n\n`;
  const sent = pageIn(lastCopy(chat));
  const startsBranch = sent && (sent.page !== page.id || chat.fixedSystem);
  const metadata: PageMetadata = { page: page.id, room, model, start: opening.length };
  if (startsBranch) metadata.follows = chat.head;
  const content = opening + excerpt(page.sections, room).text;
  const role = chat.fixedSystem ? "user" : "system";
  return { messages: [{ role, content, metadata }], parent: startsBranch ? ROOT : undefined };
}

/** What brings the model's copy up to date, which may be nothing. Undefined if the model needs a new copy. */
function update(chat: Chat, page: Page, model: string): Preface | undefined {
  const [copy, room] = [lastCopy(chat), keptRoom(chat, page, model)];
  const sent = pageIn(copy);
  if (!copy || !sent || room === undefined) return undefined;
  if (sent.page === page.id) return { messages: [] };
  const lastNote = chat.history().findLast(isChangeNote);
  const earlier = lastNote && { ...(lastNote.metadata as NoteMetadata), note: textOf(lastNote) };
  const [then, now] = [textOf(copy).slice(sent.start), excerpt(page.sections, room).text];
  const change = changeSince(then, now, wholeText(page.sections), earlier);
  if (!change || change.note.length > room * NOTE_SHARE) return undefined;
  const metadata: NoteMetadata = { touched: change.touched, growth: change.growth };
  // A new note stays in the prompt, where it accounts for the answer that follows it. A repeat need not.
  const ephemeral = earlier?.note === change.note;
  const note: SentMessage = { role: "system", content: change.note, inline: true, ephemeral, metadata };
  return { messages: change.note ? [note] : [] };
}

function turnOptions(chat: Chat, page: Page | undefined, model: string, parent: string | undefined): Options {
  return { ...modelOption(chat, model, parent), ...(page && chat.fixedSystem && { overflow: "error" }) };
}

/** A copy that has yet to be sent is read ahead alone, as otherwise every key would send it again. */
export function prepare(chat: Chat, page: Page | undefined, model: string, typed: string | undefined): void {
  const send = ({ messages, parent }: Preface, content: string) =>
    chat.prepare([...messages, { role: "user", content }], { parent, options: turnOptions(chat, page, model, parent) });
  const preface = page ? update(chat, page, model) : { messages: [] };
  if (preface && typed !== undefined) send(preface, typed);
  if (page && !preface && typed === undefined) send(newCopy(chat, page, model, likelyRoom(chat, page, model)), "?");
}

const isOverflow = (error: unknown) => error instanceof ChatError && error.code === "context_overflow";

/** Has the server count the tokens, as a page of figures or code would otherwise leave the chat itself no room. */
async function countedRoom(chat: Chat, page: Page, model: string, room: number): Promise<number> {
  const { text, length } = excerpt(page.sections, room);
  const context = contextOf(chat, model);
  if (bytesIn(text) <= context * LARGEST_SHARE) return room; // no token is shorter than a byte
  try {
    const { prompt_tokens = 0 } = await chat.check(text, { parent: ROOT, options: modelOption(chat, model, ROOT) });
    const share = prompt_tokens / context;
    return share > LARGEST_SHARE ? Math.floor((length * CONTEXT_SHARE) / share) : room;
  } catch (error) {
    // Any other refusal is left for the send to report.
    return isOverflow(error) ? countedRoom(chat, page, model, Math.floor(length * CONTEXT_SHARE)) : room;
  }
}

export async function ask(chat: Chat, page: Page | undefined, model: string, question: Question, signal: AbortSignal) {
  const { turn, text } = question;
  if (chat.history().some((message) => message.turn === turn)) return;
  const send = ({ messages, parent }: Preface) => {
    const fields = { turn, parent, options: turnOptions(chat, page, model, parent), interrupt: true, signal };
    return chat.send([...messages, { role: "user", content: text }], fields);
  };
  if (!page) return send({ messages: [] });
  const preface = update(chat, page, model);
  try {
    if (preface) return await send(preface);
  } catch (error) {
    if (!isOverflow(error) || !(preface?.messages.length || chat.fixedSystem)) throw error;
  }
  for (let room = await countedRoom(chat, page, model, likelyRoom(chat, page, model)); ; ) {
    try {
      return await send(newCopy(chat, page, model, room));
    } catch (error) {
      if (!isOverflow(error) || room < SHORTEST) throw error;
      room = Math.floor(Math.min(room, page.length) * CONTEXT_SHARE);
    }
  }
}
