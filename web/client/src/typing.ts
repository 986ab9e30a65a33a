import type { Data } from "./codec.js";

const BETWEEN_FRAMES = 100;

/** Sends the latest `prepare`, but no more often than the server could use it. */
export class Typing {
  readonly #send: (data: Data) => void;
  #latest: (() => Data) | undefined;
  #timer: ReturnType<typeof setTimeout> | undefined;

  constructor(send: (data: Data) => void) {
    this.#send = send;
  }

  /** The frame is encoded only if it is sent. */
  set(encode: (() => Data) | undefined): void {
    this.#latest = encode;
    if (!this.#timer) this.flush();
  }

  flush(): void {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    const sent = this.#latest;
    if (!sent) return;
    try {
      this.#send(sent());
    } catch {
      // `send` will say what is wrong with it.
    }
    this.#timer = setTimeout(() => {
      this.#timer = undefined;
      if (this.#latest !== sent) this.flush();
    }, BETWEEN_FRAMES);
  }
}
