import type { ChatTransport, UIMessage, UIMessageChunk } from "ai";
import type { ConnectOptions } from "../connect.js";
import { Connection } from "../connection.js";
import type { Options } from "../protocol.js";
import type { Reply } from "../reply.js";
import { uiMessages, unsent } from "./messages.js";
import { chunksOf } from "./stream.js";

export interface TransportOptions extends Pick<ConnectOptions, "token" | "codec" | "retryFor" | "WebSocket"> {
  /** For every turn, and for read-ahead. */
  options?: Options;
}

type Request<Method extends "sendMessages" | "reconnectToStream"> = Parameters<ChatTransport<UIMessage>[Method]>[0];

interface Session {
  connection: Connection;
  /** The reply that `history` gave in part. It is resumed even if it has ended since. */
  partial?: Reply;
  /** The signal of the latest request to resume. */
  resuming?: AbortSignal;
}

/** Stops waiting when `signal` aborts. */
function abortable<T>(promise: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  return new Promise((resolve, reject) => {
    if (signal?.aborted) reject(signal.reason);
    signal?.addEventListener("abort", () => reject(signal.reason), { once: true });
    promise.then(resolve, reject);
  });
}

/** A transport for the AI SDK's `useChat`. A chat's `id` is its session's id. */
export class WarmchatTransport implements ChatTransport<UIMessage> {
  readonly resumeStreamIsReplay = true;
  readonly #url: string | URL;
  readonly #given: TransportOptions;
  readonly #sessions = new Map<string, Session>();

  constructor(url: string | URL, options: TransportOptions = {}) {
    this.#url = url;
    this.#given = options;
  }

  /** The stored conversation, for `useChat`'s `messages`. */
  async history(chatId: string): Promise<UIMessage[]> {
    const session = this.#session(chatId);
    const chat = await session.connection.open();
    session.partial = chat.running();
    return uiMessages(chat.history());
  }

  /** Have the server read ahead. `text` is what has been typed after `messages`. It never throws. */
  prepare(chatId: string, messages: UIMessage[], text: string, options?: Options): void {
    const { connection } = this.#session(chatId);
    connection
      .open()
      .then((chat) => {
        const { parent, messages: earlier } = unsent(chat, messages);
        const input = text ? [...earlier, { role: "user" as const, content: text }] : [];
        chat.prepare(input, { parent, options: { ...this.#given.options, ...options } });
      })
      .catch(() => {}); // `sendMessages` will say what is wrong
  }

  /** Answer a tool's part whose state is `approval-requested`. */
  async confirm(chatId: string, toolCallId: string, allow: boolean): Promise<void> {
    (await this.#session(chatId).connection.open()).confirm(toolCallId, allow);
  }

  async sendMessages(request: Request<"sendMessages">): Promise<ReadableStream<UIMessageChunk>> {
    const { abortSignal: signal, body } = request;
    const session = this.#session(request.chatId);
    const shown = [...request.messages];
    const chat = await abortable(session.connection.open(), signal);
    const { parent, messages } = unsent(chat, shown);
    const options = { ...this.#given.options, ...(body as { options?: Options } | undefined)?.options };
    session.partial = undefined;
    return chunksOf(chat, await chat.send(messages, { parent, options, interrupt: true, signal }));
  }

  async reconnectToStream(request: Request<"reconnectToStream">): Promise<ReadableStream<UIMessageChunk> | null> {
    const { abortSignal: signal } = request;
    const session = this.#session(request.chatId);
    session.resuming = signal;
    // StrictMode aborts its first request during this wait, and so before that could stop the reply.
    const chat = await abortable(session.connection.open(), signal);
    const reply = chat.running() ?? session.partial;
    if (!reply) return null;
    session.partial = undefined;
    // `useChat` also aborts a request just before it replaces it with another, which is no reason to stop.
    const stop = () => session.resuming === signal && reply.cancel();
    signal?.addEventListener("abort", () => queueMicrotask(stop));
    return chunksOf(chat, reply);
  }

  /** Close one chat's socket, or all of them. Using a chat again opens a new one. */
  close(chatId?: string): void {
    for (const [id, { connection }] of this.#sessions) {
      if (id !== (chatId ?? id)) continue;
      connection.close();
      this.#sessions.delete(id);
    }
  }

  #session(id: string): Session {
    const session = this.#sessions.get(id) ?? {
      connection: new Connection(this.#url, { ...this.#given, session: id }),
    };
    this.#sessions.set(id, session);
    return session;
  }
}
