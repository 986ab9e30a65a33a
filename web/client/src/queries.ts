import type { Data } from "./codec.js";
import { ChatError } from "./errors.js";
import type { ServerFrame } from "./protocol.js";

interface Query {
  data: Data;
  isAnswer(frame: ServerFrame): boolean;
  resolve(frame: ServerFrame): void;
  reject(error: ChatError): void;
}

/** Frames that await an answer and store nothing, so that they can simply be sent again after a reconnect. */
export class Queries {
  readonly #send: (data: Data) => void;
  readonly #open = new Map<string, Query>();

  constructor(send: (data: Data) => void) {
    this.#send = send;
  }

  /** It replaces an open query with the same key. An answer that is an error rejects. */
  ask(key: string, data: Data, isAnswer: Query["isAnswer"]): Promise<ServerFrame> {
    this.#open.get(key)?.reject(new ChatError("cancelled", "a later request has replaced this one"));
    return new Promise((resolve, reject) => {
      this.#open.set(key, { data, isAnswer, resolve, reject });
      this.#send(data);
    });
  }

  /** Take in any frame from the server. */
  note(frame: ServerFrame): void {
    for (const [key, query] of this.#open) {
      if (frame.type === "ready") this.#send(query.data);
      if (!query.isAnswer(frame)) continue;
      this.#open.delete(key);
      if (frame.type === "error") query.reject(new ChatError(frame.code, frame.message, { field: frame.field }));
      else query.resolve(frame);
    }
  }

  fail(error: ChatError): void {
    for (const query of this.#open.values()) query.reject(error);
    this.#open.clear();
  }
}

/** Whether a frame tells that this model has loaded, or why it has not. */
export function endsLoad(frame: ServerFrame, model: string): boolean {
  if (frame.type === "models") return frame.models.some(({ name, loaded }) => name === model && loaded);
  return frame.type === "error" && !frame.turn && frame.field === "options.model" && (frame.model ?? model) === model;
}
