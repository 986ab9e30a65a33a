// The messages that the extension adds to a chat beside the questions, and which of them the panel shows.

import type { Chat, Message } from "warmchat-client";
import type { Change } from "./changes";

/** Of a message that holds a copy of the page. */
export type PageMetadata = {
  /** The page's id. */
  page: string;
  /** The number of characters that it was cut to, for this model. */
  room: number;
  model: string;
  /** Where in the message the page's text starts. */
  start: number;
  /** If it starts a new branch, the last message of the branch before. */
  follows?: string;
};

/** Of a note on how the page has changed. */
export type NoteMetadata = Omit<Change, "note">;

export const pageIn = (message: Message | undefined) =>
  message?.metadata?.page === undefined ? undefined : (message.metadata as PageMetadata);

export const isChangeNote = (message: Message) => message.metadata?.touched !== undefined;

/** The questions and answers of every branch that led here, with each point at which the page was found changed. */
export function shownMessages(chat: Chat, end = chat.head): Message[] {
  const path = chat.history(end);
  const isRepeat = (message: Message) => isChangeNote(message) && message.ephemeral;
  const shown = path.filter((message) => (pageIn(message) ? pageIn(message)?.follows : !isRepeat(message)));
  const follows = pageIn(path[0])?.follows;
  return follows ? [...shownMessages(chat, follows), ...shown] : shown;
}
