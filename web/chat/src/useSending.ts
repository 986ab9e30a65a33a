import { useRef, useState } from "preact/hooks";
import { type Chat, ChatError, type Reply, type SendOptions, type SentMessage } from "warmchat-client";

/** Sends one turn at a time. While one waits for the server, the same again is ignored, and another replaces it. */
export function useSending(chat: Chat | undefined, onProblem: (error: unknown) => void) {
  const inFlight = useRef<{ key: string; controller: AbortController }>(undefined);
  const [waiting, setWaiting] = useState<SentMessage[]>();

  /** Resolves to nothing unless the server accepts the turn. */
  const send = async (messages: SentMessage[], fields: SendOptions): Promise<Reply | undefined> => {
    const own = { key: JSON.stringify([messages, fields]), controller: new AbortController() };
    if (inFlight.current?.key === own.key) return undefined;
    inFlight.current?.controller.abort();
    inFlight.current = own;
    setWaiting(messages);
    onProblem(undefined);
    const { signal } = own.controller;
    try {
      if (!chat) throw new ChatError("unreachable", "not connected");
      return await chat.send(messages, { ...fields, interrupt: true, signal });
    } catch (error) {
      // A chat that has closed is reported as such, if it is still on show.
      if (!signal.aborted && (!chat?.error || error !== chat.error)) onProblem(error);
      return undefined;
    } finally {
      if (inFlight.current === own) {
        inFlight.current = undefined;
        setWaiting(undefined);
      }
    }
  };

  return { send, waiting, takeBack: () => inFlight.current?.controller.abort() };
}
