import { useRef, useState } from "preact/hooks";
import { type Chat, ChatError, type Message, type Part, type SentMessage, textOf } from "warmchat-client";
import { newestLeaf, systemPromptOf, versionsOf } from "./branches";
import type { Moves } from "./MessageView";
import type { Preferences } from "./preferences";
import { useKept } from "./stored";
import type { Scored } from "./Tokens";

const ALTERNATIVES = 5;

/** Images go first, so that what the server has read of them holds whatever the text becomes. */
function userMessage(text: string, images: string[]): SentMessage {
  if (!images.length) return { role: "user", content: text };
  const parts = images.map((url): Part => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text.trim() ? [...parts, { type: "text", text }] : parts };
}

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
  // The server stores no scores, so these are all there are.
  const [scored, setScored] = useState<ReadonlyMap<string, Scored>>(new Map());
  const options = preferences.probabilities ? { logprobs: ALTERNATIVES, ...preferences.options } : preferences.options;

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
      const reply = await chat.send([...systemChange(chat, parent), ...messages], {
        parent,
        options,
        interrupt: true,
        signal,
      });
      if (typeof options.logprobs === "number") {
        const opening = messages[0]?.role === "assistant" ? String(messages[0].content) : "";
        setScored((before) => new Map(before).set(reply.turn, { reply, opening }));
      }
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
    edit: (message, text, images) => send(message.parent, [userMessage(text, images)]),
    regenerate: (message) => send(message.parent, []),
    carryOn: (message) =>
      send(message.parent, [{ role: "assistant", content: textOf(message), reasoning: message.reasoning }]),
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
    scored,
    setSystem: (prompt: string) => setNewSystem(prompt),
    say: (text: string, images: string[]) => send(leaf(), [userMessage(text, images)]),
    prepare: (text: string, images: string[]) => {
      const hasInput = text !== "" || images.length > 0;
      if (!chat || !(hasInput || hasTyped.current)) return;
      hasTyped.current = hasInput;
      const messages = hasInput ? [...systemChange(chat, leaf()), userMessage(text, images)] : [];
      chat.prepare(messages, { parent: leaf(), options });
    },
    stop: () => {
      inFlight.current?.abort();
      chat?.running()?.cancel();
    },
  };
}
