import { currentToken, type TokenSource } from "./address.js";
import type { Codec, Data } from "./codec.js";
import { ChatError } from "./errors.js";
import type { ServerFrame } from "./protocol.js";

const FIRST_WAIT = 50;
const LONGEST_WAIT = 3000;
// Longer than the server's heartbeat, and shorter than the silence after which Chrome stops a worker.
const PING_AFTER = 20_000;
const ANSWER_WITHIN = 15_000;
// The same while a turn is open. The wait doubles each time it runs out, as a large frame may be on its way.
const URGENT_PING_AFTER = 1500;
const URGENT_ANSWER_WITHIN = 2000;
const BAD_TOKEN = 4401;
const FATAL = [1009, 4400, BAD_TOKEN, 4403, 4404];

export interface LinkOptions {
  address: string;
  token: TokenSource | undefined;
  codec: Codec;
  retryFor: number;
  waitForServer: boolean;
  WebSocket: typeof WebSocket;
  /** Whether a turn is open, so that silence matters at once. */
  isExpecting(): boolean;
  onFrame(frame: ServerFrame): void;
  onDrop(): void;
  onFailure(error: ChatError): void;
}

/** Keeps a socket to one session open, for as long as that can be done. */
export class Link {
  readonly #options: LinkOptions;
  #socket: WebSocket | undefined;
  #ready = false;
  #closed = false;
  #cursor: string | undefined;
  #timer: ReturnType<typeof setTimeout> | undefined;
  #wait = FIRST_WAIT;
  #failingSince: number | undefined;
  #refreshedToken = false;
  #isUrgent = false;
  #patience = URGENT_ANSWER_WITHIN;

  constructor(options: LinkOptions) {
    this.#options = options;
  }

  async open(): Promise<void> {
    const { address, codec, WebSocket } = this.#options;
    let socket: WebSocket;
    let token: string | undefined;
    try {
      token = await currentToken(this.#options.token);
      if (this.#closed) return;
      socket = new WebSocket(address, codec.subprotocol);
    } catch (cause) {
      this.#dropped(new ChatError("unreachable", `cannot connect to ${address}: ${cause}`));
      return;
    }
    this.#socket = socket;
    socket.binaryType = "arraybuffer";
    socket.onopen = () => socket.send(codec.encode({ type: "hello", token, cursor: this.#cursor }));
    socket.onmessage = ({ data }) => this.#receive(data);
    socket.onerror = () => {}; // a close follows; Node throws if nothing listens
    socket.onclose = ({ code, reason }) =>
      this.#dropped(code === 1006 ? this.#unreachable() : closedWith(code, reason));
    this.#watch();
  }

  /** Does nothing while there is no socket. Send again after the next `ready`. */
  send(data: Data): void {
    if (!this.#ready) return;
    this.#socket?.send(data);
    if (!this.#isUrgent && this.#options.isExpecting()) this.#watch();
  }

  close(): void {
    this.#closed = true;
    this.#discardSocket();
  }

  #receive(data: string | ArrayBuffer): void {
    let frame: ServerFrame;
    try {
      frame = this.#options.codec.decode(data);
    } catch {
      this.#dropped(this.#unreachable());
      return;
    }
    if (frame.type === "turn.done") this.#patience = URGENT_ANSWER_WITHIN;
    if ("cursor" in frame) this.#cursor = frame.cursor;
    if (frame.type !== "error") this.#failingSince = undefined;
    if (frame.type === "ready") {
      this.#ready = true;
      this.#refreshedToken = false;
      this.#wait = FIRST_WAIT;
    }
    try {
      this.#options.onFrame(frame);
    } finally {
      if (this.#socket) this.#watch();
    }
  }

  /** A network that vanishes closes nothing, so silence is the only sign. */
  #watch(): void {
    this.#isUrgent = this.#cursor !== undefined && this.#options.isExpecting(); // a first connection may not be retried
    this.#after(this.#isUrgent ? URGENT_PING_AFTER : PING_AFTER, () => {
      if (this.#socket?.readyState === 1) this.#socket.send(this.#options.codec.encode({ type: "ping" }));
      const uploading = (this.#socket?.bufferedAmount ?? 0) / 20;
      this.#after((this.#isUrgent ? this.#patience : ANSWER_WITHIN) + uploading, () => {
        this.#patience = Math.min(2 * this.#patience, PING_AFTER + ANSWER_WITHIN);
        this.#dropped(this.#unreachable());
      });
    });
  }

  #dropped(error: ChatError): void {
    this.#discardSocket();
    if (this.#closed) return;
    this.#failingSince ??= Date.now();
    const mayRetry = this.#cursor !== undefined || this.#options.waitForServer;
    const hopeless = !mayRetry || Date.now() - this.#failingSince >= this.#options.retryFor;
    if (error.closeCode === BAD_TOKEN && typeof this.#options.token === "function" && !this.#refreshedToken) {
      this.#refreshedToken = true;
    } else if (hopeless || FATAL.includes(error.closeCode ?? 0)) {
      this.#options.onFailure(error);
      return;
    }
    this.#after(this.#wait * (0.5 + Math.random() / 2), () => this.open());
    this.#wait = Math.min(2 * this.#wait, LONGEST_WAIT);
    this.#options.onDrop();
  }

  #discardSocket(): void {
    clearTimeout(this.#timer);
    if (this.#socket) {
      this.#socket.onopen = this.#socket.onmessage = this.#socket.onclose = null;
      this.#socket.close();
    }
    this.#socket = undefined;
    this.#ready = false;
  }

  #after(milliseconds: number, action: () => void): void {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(action, milliseconds);
  }

  #unreachable(): ChatError {
    return new ChatError("unreachable", `cannot reach a warmchat server at ${this.#options.address}`);
  }
}

function closedWith(code: number, reason: string): ChatError {
  return new ChatError("closed", reason || `the connection closed with ${code}`, { closeCode: code });
}
