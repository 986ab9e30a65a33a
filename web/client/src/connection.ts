import type { Chat } from "./chat.js";
import { type ConnectOptions, connect } from "./connect.js";

/** A chat for a user interface. It connects on first use, waits for the server, and can be opened again. */
export class Connection {
  readonly #url: string | URL;
  readonly #options: ConnectOptions;
  #attempt: { opening: Promise<Chat>; closing: AbortController } | undefined;
  #chat: Chat | undefined;

  constructor(url: string | URL, options: ConnectOptions) {
    this.#url = url;
    this.#options = options;
  }

  /** The same chat for every caller, until it fails or is closed. */
  open(): Promise<Chat> {
    if (this.#chat?.error) this.close();
    if (this.#attempt) return this.#attempt.opening;
    const closing = new AbortController();
    const options = { waitForServer: true, retryFor: Number.POSITIVE_INFINITY, ...this.#options };
    const opening = connect(this.#url, { ...options, signal: closing.signal });
    this.#attempt = { opening, closing };
    opening.then(
      (chat) => {
        if (!closing.signal.aborted) this.#chat = chat;
      },
      () => closing.signal.aborted || this.close(),
    );
    return opening;
  }

  close(): void {
    const attempt = this.#attempt;
    this.#attempt = this.#chat = undefined;
    attempt?.closing.abort();
  }
}
