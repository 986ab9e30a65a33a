// A user's message is its attachments, which are images and documents, and then the typed text. They go first, so that
// what the server has read of them holds whatever the text becomes.

import type { Message, Part, SentMessage } from "warmchat-client";

const OPENING = /^<file name="([^"\n]*)">\n/;
const CLOSING = "\n</file>\n\n";

export function documentIn(part: Part): { name: string; text: string } | undefined {
  const opening = part.type === "text" && part.text.endsWith(CLOSING) && OPENING.exec(part.text);
  return opening ? { name: opening[1] ?? "", text: part.text.slice(opening[0].length, -CLOSING.length) } : undefined;
}

export const isImage = (part: Part) => part.type === "image_url";

export function attachmentsOf({ content }: Message): Part[] {
  return typeof content === "string" ? [] : content.filter((part) => isImage(part) || documentIn(part));
}

export function typedText({ content }: Pick<SentMessage, "content">): string {
  if (!Array.isArray(content)) return content ?? "";
  return content.map((part) => (part.type === "text" && !documentIn(part) ? part.text : "")).join("");
}

export function userMessage(text: string, attachments: Part[]): SentMessage {
  if (!attachments.length) return { role: "user", content: text };
  return { role: "user", content: text.trim() ? [...attachments, { type: "text", text }] : attachments };
}
