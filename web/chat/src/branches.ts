// System messages lie in the tree like any other, but to the reader they are a setting. Branches look through them.
import { type Chat, type Message, textOf } from "warmchat-client";

function shownChildren(chat: Chat, id: string): string[] {
  return chat
    .children(id)
    .flatMap((child) => (chat.messages.get(child)?.role === "system" ? shownChildren(chat, child) : [child]));
}

/** The system messages between a message and the shown one above it, oldest first. */
function systemMessagesBefore(chat: Chat, message: Message): Message[] {
  const found: Message[] = [];
  for (
    let above = chat.messages.get(message.parent);
    above?.role === "system";
    above = chat.messages.get(above.parent)
  ) {
    found.unshift(above);
  }
  return found;
}

/** The message and its alternatives. */
export function versionsOf(chat: Chat, message: Message): string[] {
  return shownChildren(chat, (systemMessagesBefore(chat, message)[0] ?? message).parent);
}

/** What inline system messages tell the model just before this message. */
export function noteBefore(chat: Chat, message: Message): string {
  const notes = systemMessagesBefore(chat, message).filter(({ inline }) => inline);
  return notes.map(textOf).join("\n\n").trim();
}

/** Where the conversation last was beneath a message. */
export function newestLeaf(chat: Chat, id: string): string {
  if (chat.history().some((message) => message.id === id)) return chat.head;
  const beneath = new Set([id]);
  for (const message of chat.messages.values()) if (beneath.has(message.parent)) beneath.add(message.id);
  return [...beneath].at(-1) ?? id;
}

export function systemPromptOf(path: Message[]): string {
  const newest = path.findLast((message) => message.role === "system" && !message.inline && !message.ephemeral);
  return newest ? textOf(newest) : "";
}
