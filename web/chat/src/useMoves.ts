import { useRef, useState } from "preact/hooks";
import { type Chat, ChatError, type Message, type SentMessage, textOf } from "warmchat-client";
import { newestLeaf, systemPromptOf, versionsOf } from "./branches";
import type { Moves } from "./MessageView";
import type { Preferences } from "./preferences";
import { useKept } from "./stored";

/** The branch on show, and every way to move the conversation on from it. */
export function useMoves(
  session: string,
  chat: Chat | undefined,
  preferences: Preferences,
  onProblem: (error: unknown) => void,
) {
  // A branch chosen with the arrows holds until the next turn, wherever that comes from.
  const [chosen, setChosen] = useState<{ leaf: string; head: string }>();
  const [newSystem, setNewSystem] = useKept<string>(`system.${session}`);
  const [sends, setSends] = useState(0);
  const [sending, setSending] = useState(false);
  const inFlight = useRef<AbortController>(undefined);

  const [edited, setEdited] = useState<string>();
  const hasTyped = useRef(false);

  const leaf = () => {
    const shown = chosen && chosen.head === chat?.head && chat.messages.has(chosen.leaf) ? chosen.leaf : chat?.head;
    // A turn from another tab must not take an open edit out of view.
    const hidden = chat && edited && !chat.history(shown).some(({ id }) => id === edited) && chat.messages.has(edited);
    return hidden ? newestLeaf(chat, edited) : shown;
  };
  const path = chat?.history(leaf()) ?? [];
  const system = newSystem ?? (path.length ? systemPromptOf(path) : preferences.system);

  const systemChange = (open: Chat, parent: string | undefined): SentMessage[] =>
    open.fixedSystem || system === systemPromptOf(open.history(parent)) ? [] : [{ role: "system", content: system }];

  const send = async (parent: string | undefined, messages: SentMessage[]): Promise<boolean> => {
    if (inFlight.current) return false;
    inFlight.current = new AbortController();
    const { signal } = inFlight.current;
    setSending(true);
    onProblem(undefined);
    try {
      if (!chat) throw new ChatError("unreachable", "not connected");
      await chat.send([...systemChange(chat, parent), ...messages], {
        parent,
        options: preferences.options,
        interrupt: true,
        signal,
      });
      setNewSystem(undefined);
      setEdited(undefined);
      hasTyped.current = false;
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
    setEdited,
    edit: (message, content) => send(message.parent, [{ role: "user", content }]),
    regenerate: (message) => send(message.parent, []),
    carryOn: (message) => send(message.parent, [{ role: "assistant", content: textOf(message) }]),
    showVersion: (message: Message, step) => {
      if (!chat) return;
      const versions = versionsOf(chat, message);
      const id = versions.at((versions.indexOf(message.id) + step) % versions.length) ?? message.id;
      setEdited(undefined);
      setChosen({ leaf: newestLeaf(chat, id), head: chat.head });
    },
  };
  return {
    path,
    edited,
    system,
    moves,
    sends,
    sending,
    setSystem: (prompt: string) => setNewSystem(prompt),
    say: (content: string) => send(leaf(), [{ role: "user", content }]),
    prepare: (content: string) => {
      if (!chat || !(content || hasTyped.current)) return;
      hasTyped.current = content !== "";
      const messages: SentMessage[] = content ? [...systemChange(chat, leaf()), { role: "user", content }] : [];
      chat.prepare(messages, { parent: leaf(), options: preferences.options });
    },
    stop: () => {
      inFlight.current?.abort();
      chat?.running()?.cancel();
    },
  };
}
