import type { Cursor } from "./cursor.js";
import type { Message, TokenScore } from "./protocol.js";
import type { Turn } from "./turn.js";

// Chinese and Japanese put no spaces between words, so each of their characters counts as one.
const UNSPACED = "\\u3001-\\u30ff\\u3400-\\u9fff\\uff00-\\uffef\\u{20000}-\\u{3ffff}";
const WHOLE_WORD = new RegExp(`^\\s*(?:[${UNSPACED}]|[^\\s${UNSPACED}]+(?=[\\s${UNSPACED}]))`, "u");

/** One turn's reply. Iterate over it for the text in pieces, each character once. */
export class Reply implements AsyncIterable<string> {
  readonly #turn: Turn;
  readonly #cursor: Cursor;
  readonly #cancel: () => void;
  readonly #start: number;
  #readers = 0;

  /** @internal */
  constructor(turn: Turn, cursor: Cursor, cancel: () => void) {
    this.#turn = turn;
    this.#cursor = cursor;
    this.#cancel = cancel;
    this.#start = turn.place.read;
  }

  /** The turn's key. */
  get turn(): string {
    return this.#turn.place.key;
  }

  /** All the text so far. */
  get text(): string {
    return this.#turn.text;
  }

  /** The scores so far, with the option `logprobs`. */
  get tokens(): readonly TokenScore[] {
    return this.#turn.tokens;
  }

  [Symbol.asyncIterator](): AsyncGenerator<string, void> {
    return this.#pieces((unread) => unread);
  }

  /** The text one whole word at a time, each with the space before it. */
  words(): AsyncGenerator<string, void> {
    return this.#pieces((unread) => WHOLE_WORD.exec(unread)?.[0] ?? (this.#turn.outcome ? unread : ""));
  }

  /** The finished message. One that failed on the server is returned too, with the reason `error`. */
  async result(): Promise<Message> {
    const turn = this.#turn;
    while (!turn.outcome) await turn.changed();
    if (turn.outcome instanceof Error) throw turn.outcome;
    if (!this.#readers && this.#cursor.places.includes(turn.place)) {
      this.#cursor.forget(turn.place);
      await this.#cursor.save();
    }
    return turn.outcome;
  }

  /** Ask the server to stop. The reply ends soon after, and keeps its text. */
  cancel(): void {
    this.#cancel();
  }

  async *#pieces(next: (unread: string) => string): AsyncGenerator<string, void> {
    const turn = this.#turn;
    let read = this.#start;
    this.#readers += 1;
    try {
      while (!turn.outcome || read < turn.text.length) {
        const piece = next(turn.text.slice(read));
        if (!piece) {
          await turn.changed();
          continue;
        }
        yield piece;
        // Only now has the loop's body dealt with the piece.
        turn.place.read = read += piece.length;
        await this.#cursor.save();
      }
    } finally {
      this.#readers -= 1;
    }
    await this.result();
  }
}
