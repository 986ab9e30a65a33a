import { type Chat, ChatError } from "warmchat-client";

/** The models that a server lets its clients choose from. */
export type Offer = Pick<Chat, "model" | "models" | "modelPatterns">;

export const hasChoice = ({ models, modelPatterns }: Offer) => models.length > 1 || modelPatterns.length > 0;

/** The default model is asked for as "", so that the chat follows the server if that changes its default. */
export function modelOption(chat: Chat, name: string, parent?: string): { model?: string } {
  if (!hasChoice(chat) && name === chat.modelAt(parent)) return {};
  return { model: name === chat.model ? "" : name };
}

/** Resolves to false if it no longer matters. A model that has no room now is loaded by its first turn. */
export async function loadAhead(chat: Chat, name: string): Promise<boolean> {
  try {
    await chat.load(name);
  } catch (error) {
    if (!(error instanceof ChatError)) throw error;
    if (error.code === "cancelled" || error === chat.error) return false;
    if (error.code !== "overloaded") throw error;
  }
  return true;
}
