import { useLayoutEffect, useRef, useState } from "preact/hooks";
import {
  type Chat,
  ChatError,
  type Message,
  type Reply,
  randomId,
  type SendOptions,
  type SentMessage,
} from "warmchat-client";
import { type PrivateStorage, useKept } from "./stored";

/** Where a turn's message was written: in the message box, or in the editor of the message `edit`. */
export interface Origin {
  edit?: string;
}

/** A turn that has been sent, and of which the page does not know whether the server has it. */
export interface TurnInDoubt {
  turn: string;
  origin?: Origin;
  isTakenBack?: boolean;
}

interface Given {
  storage: PrivateStorage;
  session: string;
  chat: Chat | undefined;
  /** The server has a turn after all, though it was taken back, or the page was left while it waited. */
  onFound(turn: TurnInDoubt, added: Message[]): void;
  onProblem(error: unknown): void;
}

/** Sends one turn at a time. While one waits for the server, the same again is ignored, and another replaces it. */
export function useSending({ storage, session, chat, onFound, onProblem }: Given) {
  const inFlight = useRef<{ key: string; turn: string; controller: AbortController }>(undefined);
  const [waiting, setWaiting] = useState<SentMessage[]>();
  const [inDoubt = [], setInDoubt] = useKept<TurnInDoubt[]>(storage, `sent.${session}`);
  const settle = (turn: string) => setInDoubt((all) => all?.filter((other) => other.turn !== turn));

  useLayoutEffect(() => {
    for (const each of inDoubt) {
      if (!chat || each.turn === inFlight.current?.turn) continue;
      const added = [...chat.messages.values()].filter(({ turn }) => turn === each.turn);
      if (!added.length) continue;
      settle(each.turn);
      onFound(each, added);
    }
  }, [chat?.messages.size, waiting]);

  /** Resolves to nothing unless the server accepts the turn. */
  const send = async (messages: SentMessage[], fields: SendOptions, origin?: Origin): Promise<Reply | undefined> => {
    const turn = randomId();
    const own = { key: JSON.stringify([messages, fields]), turn, controller: new AbortController() };
    if (inFlight.current?.key === own.key) return undefined;
    inFlight.current?.controller.abort();
    inFlight.current = own;
    setWaiting(messages);
    setInDoubt((all = []) => [...all, { turn, origin }]);
    onProblem(undefined);
    const { signal } = own.controller;
    try {
      if (!chat) throw new ChatError("unreachable", "not connected");
      const reply = await chat.send(messages, { ...fields, turn, interrupt: true, signal });
      settle(turn);
      return reply;
    } catch (error) {
      if (signal.aborted) {
        setInDoubt((all) => all?.map((each) => (each.turn === turn ? { ...each, isTakenBack: true } : each)));
      } else if (!chat?.error || error !== chat.error) {
        // A chat that has closed is reported as such, if it is still on show.
        settle(turn);
        onProblem(error);
      }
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
