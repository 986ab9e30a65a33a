import type { Cursor } from "./cursor.js";
import { ChatError } from "./errors.js";
import { logitsIn } from "./logits.js";
import type { ClientFrame, ErrorFrame, Logits, Message, Send, ServerFrame } from "./protocol.js";
import { Reply } from "./reply.js";
import type { Transcript } from "./transcript.js";
import { type Place, Turn } from "./turn.js";

export const RESEND_AFTER = 500;

interface Followed {
  turn: Turn;
  reply: Reply;
}

interface Given {
  /** How long a turn is sent again while the server's store is down. */
  retryFor: number;
  /** The chat's current one. A reconnection may replace it. */
  transcript(): Transcript;
  send(frame: ClientFrame): void;
  shorten(message: Message, content: string): Promise<Message>;
}

/** The turns that a chat follows until they end. It sends them again after a drop, and keeps the cursor in step. */
export class OpenTurns {
  readonly #cursor: Cursor;
  readonly #given: Given;
  readonly #open = new Map<string, Followed>();
  /** The keys of turns that were given up unanswered. Such a turn may still start, from a socket that has been dropped. */
  readonly #withdrawn = new Set<string>();

  constructor(cursor: Cursor, given: Given) {
    this.#cursor = cursor;
    this.#given = given;
  }

  /** Whether the server should soon send something. Logits are never replayed, so for their sake a slow server gets the usual patience. */
  get isExpecting(): boolean {
    const turns = [...this.#open.values()].map(({ turn }) => turn);
    const isActive = turns.length > 0 || this.#given.transcript().running !== undefined;
    return isActive && !turns.some((turn) => turn.onLogits);
  }

  /** Follows the turns that the cursor holds. */
  restore(): Reply[] {
    return this.#cursor.places.map((place) => this.#follow(place).reply);
  }

  /** The reply that is being generated. Its turn is followed from now on, even if another client sent it. */
  running(): Reply | undefined {
    const transcript = this.#given.transcript();
    const message = transcript.running;
    if (!message) return undefined;
    const { turn, reply } = this.#open.get(message.turn) ?? this.#follow({ key: message.turn, read: 0 });
    turn.update(message, transcript.steps(message.id), true);
    return reply;
  }

  /** Gives a frame to its turn. The transcript must have applied it already. */
  note(frame: ServerFrame): void {
    const turn = "turn" in frame ? this.#open.get(frame.turn ?? "")?.turn : undefined;
    if (!turn) return;
    if (frame.type === "error") this.#onError(turn, frame);
    else if (frame.type === "logits") this.#onLogits(turn, frame);
    else {
      const { running, head } = this.#given.transcript();
      turn.note(frame);
      if (frame.type !== "turn.started" || running) this.#accept(turn, head);
    }
  }

  /** `resumed` says whether the server replays the events that were missed. */
  reconnected(resumed: boolean): void {
    for (const { turn } of [...this.#open.values()]) {
      turn.reconnected(resumed);
      if (!resumed && turn.place.messageId) this.#accept(turn, turn.place.messageId);
      this.#resend(turn);
    }
  }

  /** Cancels the running turn if it is one that was withdrawn. */
  cancelWithdrawn(): void {
    if (this.#withdrawn.delete(this.#given.transcript().running?.turn ?? "")) this.running()?.cancel();
  }

  /** The turns stay in the cursor, so that a later chat can carry them on. */
  end(error: ChatError): void {
    for (const { turn } of this.#open.values()) turn.settle(turn.outcome ?? error);
    this.#open.clear();
  }

  /** Follows a turn that is about to be sent, once the cursor has saved it. */
  async begin(frame: Send): Promise<Followed> {
    const text = JSON.stringify(frame);
    const open = this.#open.get(frame.turn);
    if (open && !open.turn.outcome) {
      if ((open.turn.frameText ?? text) === text) return open;
      throw new ChatError("invalid", "turn: this key was already used for a different send", { field: "turn" });
    }
    this.#withdrawn.delete(frame.turn);
    const place = { key: frame.turn, frame: JSON.parse(text), read: 0 };
    const followed = this.#follow(place);
    this.#cursor.places.push(place);
    try {
      await this.#cursor.save();
    } catch (error) {
      this.#cursor.forget(place);
      this.#open.delete(place.key);
      throw error;
    }
    return followed;
  }

  #follow(place: Place): Followed {
    const turn = new Turn(place);
    const reply = new Reply(turn, this.#cursor, {
      cancel: () => this.#cancel(turn),
      answerNow: () => this.#answerNow(turn),
      shorten: this.#given.shorten,
    });
    this.#open.set(place.key, { turn, reply });
    return { turn, reply };
  }

  /** Cancels the turn if `signal` aborts before it has ended. */
  async obey(signal: AbortSignal, turn: Turn): Promise<void> {
    const abort = () => {
      this.#cancel(turn);
      if (turn.accepted) return;
      this.#cursor.forget(turn.place);
      this.#saveUnawaited();
      turn.settle(signal.reason instanceof Error ? signal.reason : new Error(String(signal.reason)));
    };
    if (signal.aborted) abort();
    signal.addEventListener("abort", abort);
    while (!turn.outcome) await turn.changed();
    signal.removeEventListener("abort", abort);
  }

  #cancel(turn: Turn): void {
    if (!this.#open.has(turn.place.key)) return;
    turn.cancelled = true;
    this.#given.send({ type: "cancel", turn: turn.place.key });
  }

  #answerNow(turn: Turn): void {
    if (!this.#open.has(turn.place.key)) return;
    turn.mustAnswer = true;
    this.#given.send({ type: "answer", turn: turn.place.key });
  }

  #resend(turn: Turn): void {
    const { key, frame } = turn.place;
    if (turn.cancelled) this.#cancel(turn);
    if (frame && !turn.watched && this.#open.has(key)) {
      if (turn.cancelled && !turn.accepted) this.#withdraw(turn);
      else this.#given.send(frame);
    }
    if (turn.mustAnswer) this.#answerNow(turn);
  }

  #withdraw(turn: Turn): void {
    this.#withdrawn.add(turn.place.key);
    this.#fail(turn, new ChatError("closed", "the turn was withdrawn"));
  }

  #onLogits(turn: Turn, frame: Logits): void {
    try {
      turn.onLogits?.(logitsIn(frame));
    } catch (error) {
      // The app's own, which ends its turn and not the chat.
      this.#cancel(turn);
      this.#fail(turn, error instanceof Error ? error : new Error(String(error)));
    }
  }

  #onError(turn: Turn, { code, message, field, message_id }: ErrorFrame): void {
    if (code === "duplicate_turn" && message_id) {
      if (!turn.watched) this.#accept(turn, message_id); // or else its end is still to come
    } else if (code === "store_unavailable" && Date.now() - turn.sent < this.#given.retryFor) {
      setTimeout(() => this.#resend(turn), RESEND_AFTER);
    } else if (!turn.place.messageId) {
      this.#fail(turn, new ChatError(code, message, { field }));
    }
  }

  /** The turn is known to have this message, so bring its reply up to date. */
  #accept(turn: Turn, id: string): void {
    const steps = this.#given.transcript().steps(id);
    const message = steps.at(-1);
    if (!message) {
      this.#fail(turn, new ChatError("lost", "the server no longer has this turn"));
      return;
    }
    const isNews = !turn.place.messageId;
    turn.update(message, steps, message.reason === null || message === this.#given.transcript().running);
    if (turn.outcome) this.#open.delete(turn.place.key);
    if (turn.outcome instanceof Error) this.#cursor.forget(turn.place);
    if (isNews) {
      this.#cursor.forgetBefore(turn.place);
      this.#saveUnawaited();
    }
  }

  #fail(turn: Turn, error: Error): void {
    this.#open.delete(turn.place.key);
    this.#cursor.forget(turn.place);
    this.#saveUnawaited();
    turn.settle(turn.outcome ?? error);
  }

  /** If this save fails, a restored chat resends a frame that the server has already answered, which is harmless. */
  #saveUnawaited(): void {
    this.#cursor.save().catch(() => {});
  }
}
