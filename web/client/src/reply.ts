import type { Cursor } from "./cursor.js";
import { ChatError } from "./errors.js";
import type { Call, CallPiece, Message, PromptScore, TokenScore } from "./protocol.js";
import { firstSentence } from "./sentences.js";
import type { Turn } from "./turn.js";

// Chinese and Japanese put no spaces between words, so each of their characters counts as one.
const UNSPACED = "\\u3001-\\u30ff\\u3400-\\u9fff\\uff00-\\uffef\\u{20000}-\\u{3ffff}";
const WHOLE_WORD = new RegExp(`^\\s*(?:[${UNSPACED}]|[^\\s${UNSPACED}]+(?=[\\s${UNSPACED}]))`, "u");
const HALF_A_CHARACTER = /[\ud800-\udbff]$/;

/** What a reply asks of its chat. */
export interface ReplyControls {
  cancel(): void;
  answerNow(): void;
  /** Store a version of the head that has only this text, and make that the head. */
  shorten(message: Message, text: string): Promise<Message>;
}

export interface Piece {
  kind: "reasoning" | "text";
  text: string;
}

/** One turn's reply. Iterate over it for the text in pieces, each character once. */
export class Reply implements AsyncIterable<string> {
  readonly #turn: Turn;
  readonly #cursor: Cursor;
  readonly #controls: ReplyControls;
  readonly #start: Record<Piece["kind"], number>;
  readonly #startOfCalls: Record<string, number>;
  #readers = 0;
  /** Set by `interrupt`: the message that stands for this reply in the conversation. */
  #kept: Promise<Message> | undefined;

  /** @internal */
  constructor(turn: Turn, cursor: Cursor, controls: ReplyControls) {
    this.#turn = turn;
    this.#cursor = cursor;
    this.#controls = controls;
    this.#start = { text: turn.place.read, reasoning: turn.place.reasoned ?? 0 };
    this.#startOfCalls = turn.place.called ?? {};
  }

  /** The turn's key. */
  get turn(): string {
    return this.#turn.place.key;
  }

  /** The id of its latest message, once the server has accepted the turn. */
  get messageId(): string | undefined {
    return this.#turn.place.messageId;
  }

  /** All the text so far. */
  get text(): string {
    return this.#turn.text;
  }

  /** The scores so far, with the option `logprobs`. */
  get tokens(): readonly TokenScore[] {
    return this.#turn.tokens;
  }

  /** The prompt's scores, once it has ended, with the option `prompt_logprobs`. */
  get promptTokens(): readonly PromptScore[] {
    return this.#turn.promptTokens;
  }

  /** Whether scores or logits may have gone by unseen. The server stores neither. */
  get missedScores(): boolean {
    return this.#turn.missedScores;
  }

  /** All the reasoning so far. */
  get reasoning(): string {
    return this.#turn.reasoning;
  }

  /** Once it has ended. */
  get toolCalls(): readonly Call[] {
    const { outcome } = this.#turn;
    return outcome instanceof Error ? [] : (outcome?.tool_calls ?? []);
  }

  /** The calls so far. Only those that end up in `toolCalls` are made. */
  get partialCalls(): readonly CallPiece[] {
    return [...this.#turn.calls.values()];
  }

  [Symbol.asyncIterator](): AsyncGenerator<string, void> {
    return this.#texts((unread) => unread);
  }

  /** The text one whole word at a time, each with the space before it. */
  words(): AsyncGenerator<string, void> {
    return this.#texts((unread) => WHOLE_WORD.exec(unread)?.[0] ?? (this.#turn.outcome ? unread : ""));
  }

  /** The text one whole sentence at a time, each with the space after it. */
  sentences(): AsyncGenerator<string, void> {
    return this.#texts((unread) => firstSentence(unread) || (this.#turn.outcome ? unread : ""));
  }

  /** The reasoning and the text in pieces, each with its kind. */
  withReasoning(): AsyncGenerator<Piece, void> {
    return this.#pieces((unread) => unread, true);
  }

  /** The tool calls while they are written: pieces of their arguments, each character once. */
  async *callPieces(): AsyncGenerator<CallPiece, void> {
    const turn = this.#turn;
    const read = { ...this.#startOfCalls };
    this.#readers += 1;
    try {
      for (;;) {
        const call = this.partialCalls.find(({ id, arguments: text }) => text.length > (read[id] ?? 0));
        if (!call) {
          if (turn.outcome) break;
          await turn.changed();
          continue;
        }
        yield { ...call, arguments: call.arguments.slice(read[call.id] ?? 0) };
        read[call.id] = call.arguments.length;
        turn.place.called = { ...read };
        await this.#cursor.save();
      }
    } finally {
      this.#readers -= 1;
    }
    await this.result();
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
    this.#controls.cancel();
  }

  /** Ask the model to stop reasoning, and answer. */
  answerNow(): void {
    this.#controls.answerNow();
  }

  /**
   * Stop the reply, and keep only `heard`, the start of its text, for later prompts. Loops over its text end.
   * Resolves to the message that the conversation now ends with.
   */
  async interrupt(heard: string): Promise<Message> {
    if (typeof heard !== "string" || !this.text.startsWith(heard)) {
      throw new ChatError("invalid", "heard: expected the start of the reply's text", { field: "heard" });
    }
    this.cancel();
    const ended = this.#kept?.catch(() => this.result()) ?? this.result();
    this.#kept = ended.then((message) => this.#controls.shorten(message, heard.replace(HALF_A_CHARACTER, "")));
    return this.#kept;
  }

  async *#texts(next: (unread: string) => string): AsyncGenerator<string, void> {
    for await (const { text } of this.#pieces(next, false)) yield text;
  }

  async *#pieces(next: (unread: string) => string, withReasoning: boolean): AsyncGenerator<Piece, void> {
    const turn = this.#turn;
    const read = { ...this.#start };
    this.#readers += 1;
    try {
      while (!this.#kept) {
        const kind = withReasoning && read.reasoning < turn.reasoning.length ? "reasoning" : "text";
        const text = next(turn[kind].slice(read[kind]));
        if (!text) {
          if (turn.outcome) break;
          await turn.changed();
          continue;
        }
        yield { kind, text };
        // Only now has the loop's body dealt with the piece.
        turn.place[kind === "text" ? "read" : "reasoned"] = read[kind] += text.length;
        await this.#cursor.save();
      }
    } finally {
      this.#readers -= 1;
    }
    await this.result();
  }
}
