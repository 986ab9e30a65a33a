import { useEffect, useState } from "preact/hooks";
import type { Chat, State, Status } from "warmchat-client";
import { keepConnecting } from "../../ui/keepConnecting";
import type { Account } from "./account";

export interface Connection {
  chat?: Chat;
  state: State;
  status?: Status;
  error?: unknown;
}

/** Connects to a session, and draws again at most once a frame as it changes. */
export function useChat({ url, token }: Account, session: string, attempt: unknown): Connection {
  const [connection, setConnection] = useState<Connection>({ state: "connecting" });
  useEffect(() => {
    const leaving = new AbortController();
    const { signal } = leaving;
    let chat: Chat | undefined;
    let frame = 0;
    const show = (latest: Connection) => signal.aborted || setConnection(latest);
    const draw = () => {
      frame = 0;
      if (chat) show({ chat, state: chat.state, status: chat.status, error: chat.error });
    };
    const onStatus = (status: Status) => chat || show({ state: "connecting", status });
    show({ state: "connecting" });
    keepConnecting(url, { session, token, signal, onStatus }, () => show({ state: "reconnecting" })).then(
      (opened) => {
        chat = opened;
        chat.subscribe(() => {
          if (!frame) frame = requestAnimationFrame(draw);
        });
        draw();
      },
      (error) => show({ state: "closed", error }),
    );
    return () => leaving.abort();
  }, [url, token, session, attempt]);
  return connection;
}
