// Converts between the server's messages and the AI SDK's.
import type { UIMessage } from "ai";
import type { Chat } from "../chat.js";
import { imagesOf, type Part, textOf } from "../content.js";
import type { Message, SentMessage } from "../protocol.js";
import { ROOT } from "../transcript.js";
import { toolPart } from "./tools.js";

function uiParts(message: Message): UIMessage["parts"] {
  const parts: UIMessage["parts"] = imagesOf(message).map((url) => ({
    type: "file",
    mediaType: /^data:([^;,]+)/.exec(url)?.[1] ?? "image/*",
    url,
  }));
  if (message.reasoning) parts.push({ type: "reasoning", text: message.reasoning });
  if (textOf(message)) parts.push({ type: "text", text: textOf(message) });
  return parts;
}

/** A reply and those that follow its tools' results are one message, which has the first one's id. */
export function uiMessages(path: Message[]): UIMessage[] {
  const shown: UIMessage[] = [];
  for (const [index, message] of path.entries()) {
    const { id, role, tool_calls: calls = [] } = message;
    if (role === "tool") continue;
    const parts = [...uiParts(message), ...calls.map((call) => toolPart(call, path.slice(index)))];
    if (role === "assistant" && path[index - 1]?.role === "tool") shown.at(-1)?.parts.push(...parts);
    else shown.push({ id, role, parts });
  }
  return shown;
}

/** The last stored message of those that make up the shown one with this id. */
function endOf(chat: Chat, id: string): string {
  const path = chat.history();
  let index = path.findIndex((message) => message.id === id);
  if (index < 0) return chat.steps(id).at(-1)?.id ?? id;
  while (path[index + 1] && (path[index + 1]?.role === "tool" || path[index]?.role === "tool")) index += 1;
  return path[index]?.id ?? id;
}

function contentOf({ parts }: Pick<UIMessage, "parts">): string | Part[] {
  const content = parts.flatMap((part): Part[] => {
    if (part.type === "text") return [{ type: "text", text: part.text }];
    if (part.type !== "file") return [];
    if (part.mediaType.startsWith("image/")) return [{ type: "image_url", image_url: { url: part.url } }];
    return [{ type: "file", file: { file_data: part.url, filename: part.filename } }];
  });
  return content.every(({ type }) => type === "text") ? textOf({ content }) : content;
}

/** An edit keeps a message's id, so its content must match too. A stopped reply may have more text on the server. */
function isStored(shown: UIMessage, stored: Message): boolean {
  if (shown.role === "assistant") return true;
  return JSON.stringify(contentOf(shown)) === JSON.stringify(contentOf({ parts: uiParts(stored) }));
}

/**
 * The messages that the server may lack, and where they go. `useChat` makes up the ids of the user's messages, so one
 * that was sent before can be among them. The server then reuses its own copy.
 */
export function unsent(chat: Chat, shown: UIMessage[]): { parent: string; messages: SentMessage[] } {
  const known = shown.findLastIndex((message, index) => {
    const stored = chat.messages.get(message.id);
    // The count differs if the app has removed or added an earlier message.
    return stored && isStored(message, stored) && uiMessages(chat.history(stored.id)).length === index + 1;
  });
  const messages = shown.slice(known + 1).map((message) => ({ role: message.role, content: contentOf(message) }));
  return { parent: endOf(chat, shown[known]?.id ?? ROOT), messages };
}
