import { useRef, useState } from "preact/hooks";
import { type Chat, ChatError, type Message, type SentMessage, textOf } from "warmchat-client";
import { newestLeaf, systemPromptOf, versionsOf } from "./branches";
import type { Moves } from "./MessageView";
import type { Preferences } from "./preferences";

/** The branch on show, and every way to move the conversation on from it. */
export function useMoves(chat: Chat | undefined, preferences: Preferences, onProblem: (error: unknown) => void) {
  // A branch chosen with the arrows holds until the next turn, wherever that comes from.
  const [chosen, setChosen] = useState<{ leaf: string; head: string }>();
  const [newSystem, setNewSystem] = useState<string>();
  const [sends, setSends] = useState(0);
  const [sending, setSending] = useState(false);
  const inFlight = useRef<AbortController>(undefined);

  const leaf = () =>
    chosen && chosen.head === chat?.head && chat.messages.has(chosen.leaf) ? chosen.leaf : chat?.head;
  const path = chat?.history(leaf()) ?? [];
  const system = newSystem ?? (path.length ? systemPromptOf(path) : preferences.system);

  const send = async (parent: string | undefined, messages: SentMessage[]): Promise<boolean> => {
    if (inFlight.current) return false;
    inFlight.current = new AbortController();
    const { signal } = inFlight.current;
    setSending(true);
    onProblem(undefined);
    try {
      if (!chat) throw new ChatError("unreachable", "not connected");
      const changed = !chat.fixedSystem && system !== systemPromptOf(chat.history(parent));
      const all: SentMessage[] = changed ? [{ role: "system", content: system }, ...messages] : messages;
      await chat.send(all, { parent, options: preferences.options, interrupt: true, signal });
      setNewSystem(undefined);
      setSends((count) => count + 1);
      return true;
    } catch (error) {
      if (!signal.aborted) onProblem(error);
      return false;
    } finally {
      inFlight.current = undefined;
      setSending(false);
    }
  };

  const moves: Moves = {
    edit: (message, content) => send(message.parent, [{ role: "user", content }]),
    regenerate: (message) => send(message.parent, []),
    carryOn: (message) => send(message.parent, [{ role: "assistant", content: textOf(message) }]),
    showVersion: (message: Message, step) => {
      if (!chat) return;
      const versions = versionsOf(chat, message);
      const id = versions.at((versions.indexOf(message.id) + step) % versions.length) ?? message.id;
      setChosen({ leaf: newestLeaf(chat, id), head: chat.head });
    },
  };
  return {
    path,
    system,
    moves,
    sends,
    sending,
    setSystem: (prompt: string) => setNewSystem(prompt),
    say: (content: string) => send(leaf(), [{ role: "user", content }]),
    stop: () => {
      inFlight.current?.abort();
      chat?.running()?.cancel();
    },
  };
}
