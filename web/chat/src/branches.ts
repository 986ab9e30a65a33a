// System messages lie in the tree like any other, but to the reader they are a setting. Branches look through them.
import { type Chat, type Message, textOf } from "warmchat-client";

function shownChildren(chat: Chat, id: string): string[] {
  return chat
    .children(id)
    .flatMap((child) => (chat.messages.get(child)?.role === "system" ? shownChildren(chat, child) : [child]));
}

/** The message and its alternatives. */
export function versionsOf(chat: Chat, message: Message): string[] {
  let parent = message.parent;
  for (let above = chat.messages.get(parent); above?.role === "system"; above = chat.messages.get(parent)) {
    parent = above.parent;
  }
  return shownChildren(chat, parent);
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
