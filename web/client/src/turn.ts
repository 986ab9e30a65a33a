import { textOf } from "./content.js";
import { ChatError } from "./errors.js";
import type { Logits } from "./logits.js";
import type { CallPiece, Message, PromptScore, Send, ServerFrame, TokenScore } from "./protocol.js";

/** What a saved cursor holds of a turn. */
export interface Place {
  key: string;
  /** Until the server accepts it. */
  frame?: Send;
  /** Once the server has accepted it. */
  messageId?: string;
  /** How much of the text the app has had. */
  read: number;
  /** And of the reasoning. */
  reasoned?: number;
  /** And of each call's arguments, by its id. */
  called?: Record<string, number>;
}

/** A turn as the chat keeps it. `Reply` is the app's view of it. */
export class Turn {
  readonly place: Place;
  readonly sent = Date.now();
  readonly tokens: TokenScore[] = [];
  /** By their ids. */
  readonly calls = new Map<string, CallPiece>();
  /** As sent, if this chat sent it. */
  readonly frameText: string | undefined;
  text = "";
  reasoning = "";
  promptTokens: PromptScore[] = [];
  missedScores = false;
  onLogits: ((logits: Logits) => void) | undefined;
  accepted: boolean;
  /** Every event since its start has arrived. */
  watched = false;
  cancelled = false;
  mustAnswer = false;
  outcome: Message | Error | undefined;
  /** Of a store that lost its tail, and is writing it again. */
  #ahead = false;
  #waiting: (() => void)[] = [];

  constructor(place: Place) {
    this.place = place;
    this.accepted = place.messageId !== undefined;
    this.frameText = place.frame && JSON.stringify(place.frame);
  }

  changed(): Promise<void> {
    return new Promise((resolve) => this.#waiting.push(resolve));
  }

  /** Take what a logged event has that the transcript does not keep. */
  note(event: ServerFrame): void {
    if (event.type === "delta" && !this.#ahead) this.tokens.push(...(event.tokens ?? []));
    if (event.type === "turn.done") this.promptTokens = event.prompt_logprobs ?? [];
    if (event.type !== "turn.started") return;
    this.watched = true;
    // Scoring a prompt takes time even without a reply, and the app may want to cancel it.
    const { prompt_logprobs, prompt_logits } = this.place.frame?.options ?? {};
    if (typeof prompt_logprobs !== "number" && !prompt_logits) return;
    this.accepted = true;
    this.settle(this.outcome);
  }

  reconnected(resumed: boolean): void {
    this.watched &&= resumed;
    // Logits are never replayed.
    if (this.onLogits || (this.accepted && !resumed)) this.missedScores = true;
  }

  /** Take in the reply as the server now has it. The last of a turn's `steps` has all its text, but only its own reasoning. */
  update(message: Message, steps: Message[], running: boolean): void {
    const text = textOf(message);
    const reasoning = steps.map((step) => step.reasoning ?? "").join("");
    this.place.messageId = message.id;
    delete this.place.frame;
    this.accepted = true;
    this.missedScores ||= !this.watched;
    this.#ahead = !(text.startsWith(this.text) && reasoning.startsWith(this.reasoning));
    if (!this.#ahead) {
      this.text = text;
      this.reasoning = reasoning;
      if (!(running && message.reason)) this.#updateCalls(message); // or else the server makes these calls
      this.settle(running ? undefined : message);
    } else if (!(running && this.text.startsWith(text) && this.reasoning.startsWith(reasoning))) {
      // A store that lost its tail may yet write the same text again; this one has not.
      this.settle(new ChatError("lost", "the server lost the end of this reply, and now has a different one"));
    }
  }

  /** A call never gets shorter, though a store that lost its tail may have less of it for a while. */
  #updateCalls(message: Message): void {
    const finished = message.tool_calls?.map((call) => ({ id: call.id, ...call.function }));
    for (const call of message.partial_calls ?? finished ?? []) {
      if (call.arguments.length > (this.calls.get(call.id)?.arguments.length ?? 0)) this.calls.set(call.id, call);
    }
  }

  settle(outcome: Message | Error | undefined): void {
    this.outcome = outcome;
    for (const resolve of this.#waiting.splice(0)) resolve();
  }
}
