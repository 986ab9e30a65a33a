import { checkedId, DEFAULT_URL, randomId, serverAddress, type TokenSource } from "./address.js";
import { Chat } from "./chat.js";
import { type Codec, json } from "./codec.js";
import { Cursor, type CursorStorage } from "./cursor.js";
import type { Status } from "./protocol.js";

export interface ConnectOptions {
  /** By default the one in `storage`, or else a new one. */
  session?: string;
  token?: TokenSource;
  /** JSON by default. For MessagePack, pass `msgpack` from `warmchat-client/msgpack`. */
  codec?: Codec;
  /** Keeps the reader's place, for `Chat.restored`. */
  storage?: CursorStorage;
  /** Milliseconds to wait for a server that goes away after the first connection. Two minutes by default. */
  retryFor?: number;
  /** Retry the first connection too, for as long as `retryFor`. */
  waitForServer?: boolean;
  /** Gets each `status` frame, from before `connect` resolves. */
  onStatus?: (status: Status) => void;
  /** Closes the chat, or gives up connecting. */
  signal?: AbortSignal;
  WebSocket?: typeof WebSocket;
}

/** Open a session. It resolves once the model has loaded, and by default rejects at once if the server is not there. */
export async function connect(url: string | URL = DEFAULT_URL, options: ConnectOptions = {}): Promise<Chat> {
  const { token, codec = json, retryFor = 120_000, waitForServer = false, onStatus, signal } = options;
  const cursor = await Cursor.load(options.storage, options.session, randomId());
  const address = `${serverAddress(url, "ws")}/v1/sessions/${checkedId(cursor.session, "session")}`;
  signal?.throwIfAborted();
  const link = { address, token, codec, retryFor, waitForServer, WebSocket: options.WebSocket ?? WebSocket };
  const chat = new Chat(cursor, link);
  const close = () => chat.close();
  signal?.addEventListener("abort", close);
  let reported: Status | undefined;
  return new Promise((resolve, reject) => {
    chat.subscribe(() => {
      if (chat.status && chat.status !== reported) onStatus?.(chat.status);
      reported = chat.status;
      if (chat.state === "open") resolve(chat);
      if (chat.state !== "closed") return;
      signal?.removeEventListener("abort", close);
      reject(signal?.aborted ? signal.reason : chat.error);
    });
  });
}
