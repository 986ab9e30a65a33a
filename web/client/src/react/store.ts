import type { Chat, State } from "../chat.js";
import type { ConnectOptions } from "../connect.js";
import { Connection } from "../connection.js";
import type { Message, Status } from "../protocol.js";
import type { Reply } from "../reply.js";
import type { ToolRun } from "../tools.js";

/** What a component draws. Every change makes a new one. */
export interface View {
  /** For anything that the hook does not offer. Undefined until the first connection. */
  chat: Chat | undefined;
  /** From the root to the head, with the running reply's text so far. */
  messages: Message[];
  /** The calls that the server makes for the running turn. */
  tools: readonly ToolRun[];
  /** The names that the option `assistant` takes. */
  assistants: string[];
  /** The assistant of this conversation or token, if any. */
  assistant: string | undefined;
  state: State;
  status: Status | undefined;
  /** Whether a reply is running, or a turn waits to be accepted. */
  busy: boolean;
  /** Why the last turn was refused, or the chat is closed. */
  error: Error | undefined;
}

const BEFORE_CONNECTING: View = {
  chat: undefined,
  messages: [],
  tools: [],
  assistants: [],
  assistant: undefined,
  state: "connecting",
  status: undefined,
  busy: false,
  error: undefined,
};

/** A chat as an external store of React's. It holds a socket only while a component is subscribed. */
export class ChatStore {
  readonly #connection: Connection;
  readonly #listeners = new Set<() => void>();
  #view = BEFORE_CONNECTING;
  #chat: Chat | undefined;
  #sending: AbortController | undefined;
  #loading: Status | undefined;
  #refusal: Error | undefined;
  #failure: Error | undefined;
  #isUnmounted = false;

  constructor(url: string, options: ConnectOptions) {
    const onStatus = (status: Status) => {
      this.#loading = status;
      this.#publish();
    };
    this.#connection = new Connection(url, { ...options, onStatus });
  }

  readonly view = (): View => this.#view;

  readonly subscribe = (listener: () => void): (() => void) => {
    this.#listeners.add(listener);
    this.#isUnmounted = false;
    this.#open();
    return () => {
      this.#listeners.delete(listener);
      // StrictMode subscribes again at once, and should find the same socket.
      queueMicrotask(() => {
        if (this.#listeners.size) return;
        this.#isUnmounted = true;
        this.#connection.close();
      });
    };
  };

  /** Run `action` once the chat is open. */
  async use(action: (chat: Chat) => void): Promise<void> {
    const chat = await this.#open();
    if (chat) action(chat);
  }

  /** Start a turn, in place of any that still waits. Resolves to nothing unless the server accepts it. */
  async start(send: (chat: Chat, signal: AbortSignal) => Promise<Reply>): Promise<Reply | undefined> {
    this.#sending?.abort();
    const sending = new AbortController();
    this.#sending = sending;
    this.#refusal = undefined;
    this.#publish();
    try {
      const chat = await this.#open();
      return chat && (await send(chat, sending.signal));
    } catch (error) {
      if (!sending.signal.aborted) this.#refusal = error as Error;
      return undefined;
    } finally {
      if (this.#sending === sending) this.#sending = undefined;
      this.#publish();
    }
  }

  stop(): void {
    this.#sending?.abort();
    this.#sending = undefined;
    this.#chat?.running()?.cancel();
    this.#publish();
  }

  async #open(): Promise<Chat | undefined> {
    if (this.#isUnmounted) return undefined;
    try {
      const chat = await this.#connection.open();
      if (chat === this.#chat) return chat;
      chat.subscribe(() => this.#publish());
      this.#chat = chat;
      this.#failure = undefined;
    } catch (error) {
      if (this.#isUnmounted) return undefined;
      this.#failure = error as Error;
    }
    this.#publish();
    return this.#failure ? undefined : this.#chat;
  }

  #publish(): void {
    const chat = this.#chat;
    this.#view = {
      chat,
      messages: chat?.history() ?? [],
      tools: chat?.tools ?? [],
      assistants: chat?.assistants ?? [],
      assistant: chat?.assistantAt(),
      state: this.#failure ? "closed" : (chat?.state ?? "connecting"),
      status: chat ? chat.status : this.#loading,
      busy: this.#sending !== undefined || chat?.running() !== undefined,
      error: this.#failure ?? chat?.error ?? this.#refusal,
    };
    for (const listener of this.#listeners) listener();
  }
}
