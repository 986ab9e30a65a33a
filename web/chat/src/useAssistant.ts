import type { Chat, Options } from "warmchat-client";
import { type PrivateStorage, useKept } from "./stored";

export type Assistant = ReturnType<typeof useAssistant>;

/** The chat's assistant, or "" for none. A chat keeps the one that it began with. */
export function useAssistant(storage: PrivateStorage, session: string, chat: Chat | undefined) {
  const [picked, pick] = useKept<string>(storage, `assistant.${session}`);
  const choices = chat && !chat.assistant && !chat.messages.size ? chat.assistants : [];
  const name = choices.find((choice) => choice === picked) ?? chat?.assistantAt() ?? "";
  const allows = (option: string) => chat?.clientOptions?.includes(option) ?? true;
  return {
    name,
    /** Empty once there is nothing to pick. */
    choices,
    pick,
    allows,
    /** A turn's options: those that this token may set, and the assistant. */
    options: (wanted: Options): Options => ({
      ...Object.fromEntries(Object.entries(wanted).filter(([option]) => allows(option))),
      assistant: name,
    }),
  };
}
