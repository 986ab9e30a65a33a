// Cuts a page's text to the room that the model has for it.

import type { Sections } from "./reader";

export const GAP = "[Some text is left out here.]";
/** The share of the room that a long article must leave for its replies. */
const REPLIES_SHARE = 1 / 3;
/** Up to the end of a sentence or a line. Text that has neither is split every 300 characters. */
const SENTENCE = /.{1,300}?(?:[.!?](?=\s|$)|[。！？]|$)\s*|.{1,300}\s*|\s+/gmu;

export interface Excerpt {
  text: string;
  /** How many of the page's characters it has. */
  length: number;
}

/** Each keeps the white space that follows it, so they join up to the text again. */
export const sentencesOf = (text: string): string[] => text.match(SENTENCE) ?? [];

export const wholeText = ({ lead, replies, extras }: Sections) => [lead, replies, extras].filter(Boolean).join("\n\n");

function startOf(text: string, room: number): string {
  if (text.length <= room) return text;
  return sentencesOf(text.slice(0, room)).slice(0, -1).join("");
}

/** At most `room` characters: the start of each section, with a mark wherever one was cut. */
export function excerpt({ lead, replies, extras }: Sections, room: number): Excerpt {
  const reserved = Math.min(replies.length, Math.floor(room * REPLIES_SHARE));
  const parts: string[] = [];
  let length = 0;
  for (const [text, limit] of [
    [lead, room - reserved],
    [replies, room],
    [extras, room],
  ] as const) {
    const start = startOf(text, limit - length);
    length += start.length;
    if (start) parts.push(start.trimEnd());
    if (start !== text && parts.at(-1) !== GAP) parts.push(GAP);
  }
  return { text: parts.join("\n\n"), length };
}
