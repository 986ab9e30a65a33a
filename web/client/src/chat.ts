import { checkedId, randomId } from "./address.js";
import type { Codec, Data } from "./codec.js";
import { type Part, textOf } from "./content.js";
import type { Cursor } from "./cursor.js";
import { ChatError } from "./errors.js";
import { Link, type LinkOptions } from "./link.js";
import { logitsIn } from "./logits.js";
import { checkReader, edited, encode, type Input, inputFields, type SendOptions } from "./outgoing.js";
import type {
  Checked,
  ClientFrame,
  ErrorFrame,
  Limits,
  Logits,
  Message,
  ModelChoice,
  Options,
  Ready,
  Send,
  ServerFrame,
  Status,
} from "./protocol.js";
import { endsLoad, Queries } from "./queries.js";
import { Reply } from "./reply.js";
import { type ToolRun, ToolRuns } from "./tools.js";
import { Transcript } from "./transcript.js";
import { type Place, Turn } from "./turn.js";
import { Typing } from "./typing.js";

const RESEND_AFTER = 500;

export type State = "connecting" | "open" | "reconnecting" | "closed";

/** One conversation, kept in step with the server. `connect` makes it. */
export class Chat {
  /** The server's default model, which `limits.context`, `defaults`, `images` and `softPrompts` describe. */
  model = "";
  /** The names that the option `model` takes, beside any that matches one of `modelPatterns`. */
  models: ModelChoice[] = [];
  modelPatterns: string[] = [];
  limits!: Limits;
  /** The options that hold where a turn gives none. */
  defaults: Options = {};
  /** Whether the server sets the system prompt itself. */
  fixedSystem = false;
  /** Whether the model takes images. */
  images = false;
  /** The names that the option `soft_prompt` takes. */
  softPrompts: string[] = [];
  /** The names that the option `assistant` takes. */
  assistants: string[] = [];
  /** The assistant that the token is bound to, if it is. */
  assistant: string | undefined;
  /** The only options that a bound token may set. */
  clientOptions: string[] | undefined;
  state: State = "connecting";
  /** Why the chat is closed. */
  error: ChatError | undefined;
  /** The progress of the model's load or of a turn that has no text yet. */
  status: Status | undefined;
  /** The replies that `storage` says were not read to their end. Each goes on from where the reading stopped. */
  readonly restored: Reply[];

  readonly #link: Link;
  readonly #codec: Codec;
  readonly #cursor: Cursor;
  readonly #retryFor: number;
  readonly #open = new Map<string, { turn: Turn; reply: Reply }>();
  /** The keys of turns that were given up unanswered. Such a turn may still start, from a socket that has been dropped. */
  readonly #withdrawn = new Set<string>();
  readonly #listeners = new Set<() => void>();
  readonly #typing = new Typing((data) => this.#link.send(data));
  readonly #queries = new Queries((data) => this.#link.send(data));
  readonly #tools = new ToolRuns();
  #transcript = new Transcript();
  #seq = 0;

  /** @internal */
  constructor(cursor: Cursor, options: Omit<LinkOptions, `on${string}` | "isExpecting">) {
    this.#cursor = cursor;
    this.#codec = options.codec;
    this.#retryFor = options.retryFor;
    this.restored = cursor.places.map((place) => this.#follow(place).reply);
    this.#link = new Link({
      ...options,
      isExpecting: () => this.#isExpecting(),
      onFrame: (frame) => {
        this.#handle(frame);
        this.#queries.note(frame);
      },
      onDrop: () => this.#setState(this.state === "connecting" ? "connecting" : "reconnecting"),
      onFailure: (error) => this.#end(error),
    });
    this.#link.open();
  }

  get session(): string {
    return this.#cursor.session;
  }

  get head(): string {
    return this.#transcript.head;
  }

  /** Every message of every branch, by id, oldest first. A message that changes becomes a new object. */
  get messages(): ReadonlyMap<string, Message> {
    return this.#transcript.messages;
  }

  /** The calls that the server makes for the running turn, each with its latest status. */
  get tools(): readonly ToolRun[] {
    return this.#tools.all;
  }

  /** The messages from the root to `end`. */
  history(end = this.head): Message[] {
    return this.#transcript.path(end);
  }

  /** The ids of a message's children, oldest first. */
  children(id: string): readonly string[] {
    return this.#transcript.children.get(id) ?? [];
  }

  /** The model that a turn under this message gets unless it names another. */
  modelAt(id = this.head): string {
    return this.#held("model", id) || this.model;
  }

  /** The assistant that a turn under this message gets, if any. */
  assistantAt(id = this.head): string | undefined {
    return this.assistant ?? (this.#held("assistant", id) || undefined);
  }

  /** The replies and tool results that the server added in this reply's turn, in order. */
  steps(id: string): Message[] {
    return this.#transcript.steps(id);
  }

  /** Answer a call whose status is `confirm`. It does nothing for any other, or for one that has been answered. */
  confirm(call: string, allow: boolean): void {
    if (!this.#tools.answer(call, allow)) return;
    this.#sendAnswers();
    this.#setState(this.state);
  }

  /** Call `listener` after every change to the messages, `tools`, `models`, `state` or `status`. Returns a function that stops it. */
  subscribe(listener: () => void): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  /** Resolves once the server has accepted the turn, and rejects with a `ChatError` if it refuses. */
  async send(input?: Input, { signal, turn: key, onLogits, ...fields }: SendOptions = {}): Promise<Reply> {
    signal?.throwIfAborted();
    if (this.error) throw this.error;
    checkReader({ ...fields, onLogits });
    // The parent is always named, so that a late resend cannot land somewhere else.
    let parent = fields.parent ?? this.head;
    if (fields.interrupt && parent === this.head && this.#transcript.isCallingTools) {
      // The server gives each unfinished call a result as it stops, and the new turn belongs after those.
      const running = this.running();
      running?.cancel();
      parent = (await running?.result())?.id ?? parent;
      signal?.throwIfAborted();
    }
    const frame: Send = {
      type: "send",
      turn: checkedId(key ?? randomId(), "turn"),
      ...fields,
      ...inputFields(input),
      parent,
    };
    const data = this.#encode(frame);
    this.#typing.set(undefined);
    const { turn, reply } = await this.#begin(frame);
    turn.onLogits ??= onLogits;
    if (signal) this.#obey(signal, turn);
    if (!turn.outcome) this.#link.send(data);
    while (!turn.accepted && !turn.outcome) await turn.changed();
    if (!turn.accepted) throw turn.outcome;
    return reply;
  }

  /** Send a new version of a message, with the held options and the flags that it has. */
  async edit(id: string, content: string | Part[], fields: Omit<SendOptions, "parent"> = {}): Promise<Reply> {
    const old = this.messages.get(id);
    if (!old) throw new ChatError("invalid", `this session has no message "${id}"`, { field: "message" });
    const options = { ...old.options, ...fields.options };
    return this.send([edited(old, content)], { ...fields, parent: old.parent, options });
  }

  /** Rejects as `send` would for this input and these options, but starts nothing. */
  async check(input?: Input, { parent, options }: Pick<SendOptions, "parent" | "options"> = {}): Promise<Checked> {
    if (this.error) throw this.error;
    const turn = randomId();
    const data = this.#encode({ type: "check", turn, ...inputFields(input), parent, options });
    return (await this.#queries.ask(turn, data, (frame) => "turn" in frame && frame.turn === turn)) as Checked;
  }

  /** Have the server load a model ahead of a turn. Rejects if it cannot, or if another is asked for. */
  async load(name: string): Promise<void> {
    if (this.error) throw this.error;
    const model = name || this.model;
    this.#typing.set(undefined);
    await this.#queries.ask("load", this.#encode({ type: "prepare", options: { model } }), (frame) =>
      endsLoad(frame, model),
    );
  }

  /** Say what `send` would be given now, for the server to read ahead. It may be called at every key. */
  prepare(input?: Input, { parent, options }: Pick<SendOptions, "parent" | "options"> = {}): void {
    if (!this.error) this.#typing.set(() => this.#encode({ type: "prepare", ...inputFields(input), parent, options }));
  }

  /** The reply that is being generated, even if another client asked for it. */
  running(): Reply | undefined {
    const message = this.#transcript.running;
    if (!message || this.error) return undefined;
    const { turn, reply } = this.#open.get(message.turn) ?? this.#follow({ key: message.turn, read: 0 });
    turn.update(message, this.steps(message.id), true);
    return reply;
  }

  /** Let go of the socket. A running reply goes on for as long as the server's `--detach-timeout`. */
  close(): void {
    this.#end(new ChatError("closed", "the chat was closed"));
  }

  async #begin(frame: Send): Promise<{ turn: Turn; reply: Reply }> {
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

  #follow(place: Place): { turn: Turn; reply: Reply } {
    const turn = new Turn(place);
    const reply = new Reply(turn, this.#cursor, {
      cancel: () => this.#cancel(turn),
      answerNow: () => this.#answerNow(turn),
      shorten: (message, text) => this.#shorten(message, text),
    });
    this.#open.set(place.key, { turn, reply });
    return { turn, reply };
  }

  /** The value that the nearest message at or above `id` gives a held option. */
  #held(option: "model" | "assistant", id: string): string | undefined {
    const named = this.history(id).findLast(({ options }) => typeof options?.[option] === "string");
    return named?.options?.[option] as string | undefined;
  }

  async #shorten(message: Message, content: string): Promise<Message> {
    if (message.id !== this.head || message.role !== "assistant") {
      throw new ChatError("invalid", "only the reply that ends the conversation can be interrupted");
    }
    if (content === textOf(message) && !message.tool_calls) return message;
    const fields = { parent: message.parent, options: message.options, reply: false };
    return (await this.send([{ role: "assistant", content }], fields)).result();
  }

  /** Logits are never replayed, so for their sake a slow server gets the usual patience. */
  #isExpecting(): boolean {
    const turns = [...this.#open.values()].map(({ turn }) => turn);
    return (turns.length > 0 || this.#transcript.running !== undefined) && !turns.some((turn) => turn.onLogits);
  }

  #encode(frame: ClientFrame): Data {
    return encode(frame, this.#codec, this.limits.frame_bytes);
  }

  async #obey(signal: AbortSignal, turn: Turn): Promise<void> {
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
    this.#link.send(this.#codec.encode({ type: "cancel", turn: turn.place.key }));
  }

  #answerNow(turn: Turn): void {
    if (!this.#open.has(turn.place.key)) return;
    turn.mustAnswer = true;
    this.#link.send(this.#codec.encode({ type: "answer", turn: turn.place.key }));
  }

  #resend(turn: Turn): void {
    const { key, frame } = turn.place;
    if (turn.cancelled) this.#cancel(turn);
    if (frame && !turn.watched && this.#open.has(key)) {
      if (turn.cancelled && !turn.accepted) this.#withdraw(turn);
      else this.#link.send(this.#codec.encode(frame));
    }
    if (turn.mustAnswer) this.#answerNow(turn);
  }

  #withdraw(turn: Turn): void {
    this.#withdrawn.add(turn.place.key);
    this.#fail(turn, new ChatError("closed", "the turn was withdrawn"));
  }

  #sendAnswers(): void {
    for (const answer of this.#tools.answers) this.#link.send(this.#codec.encode(answer));
  }

  #handle(frame: ServerFrame): void {
    const turn = "turn" in frame ? this.#open.get(frame.turn ?? "")?.turn : undefined;
    switch (frame.type) {
      case "ready":
        this.#onReady(frame);
        break;
      case "status":
        this.status = frame;
        break;
      case "models":
        this.models = frame.models;
        if (this.status?.state === "loading") this.status = undefined;
        break;
      case "error":
        if (turn) this.#onError(turn, frame);
        if (frame.code === "store_unavailable") setTimeout(() => this.#sendAnswers(), RESEND_AFTER);
        if (!this.status || this.status.turn !== frame.turn) return;
        this.status = undefined; // the wait for a model has failed
        break;
      case "logits":
        if (turn) this.#onLogits(turn, frame);
        return;
      case "turn.started":
      case "delta":
      case "turn.step":
      case "tool":
      case "turn.done":
        if (frame.seq <= this.#seq) return;
        this.#seq = frame.seq;
        this.status = undefined;
        this.#transcript.apply(frame);
        if (frame.type === "tool") this.#tools.note(frame);
        if (frame.type === "turn.done") this.#tools.replace([]);
        turn?.note(frame);
        if (turn && (frame.type !== "turn.started" || this.#transcript.running)) this.#accept(turn, this.head);
        break;
      default:
        return;
    }
    if (this.#withdrawn.delete(this.#transcript.running?.turn ?? "")) this.running()?.cancel();
    this.#setState(frame.type === "ready" ? "open" : this.state);
  }

  #onReady(ready: Ready): void {
    this.model = ready.model;
    this.models = ready.models;
    this.modelPatterns = ready.model_patterns;
    this.limits = ready.limits;
    this.defaults = ready.defaults;
    this.fixedSystem = ready.fixed_system;
    this.images = ready.images;
    this.softPrompts = ready.soft_prompts;
    this.assistants = ready.assistants ?? [];
    this.assistant = ready.assistant;
    this.clientOptions = ready.assistant === undefined ? undefined : (ready.client_options ?? []);
    this.status = undefined;
    this.#seq = ready.seq;
    if (!ready.resumed) {
      this.#transcript = new Transcript(ready.messages, ready.head, ready.tools !== undefined);
      this.#tools.replace(ready.tools ?? []);
    }
    for (const { turn } of [...this.#open.values()]) {
      turn.reconnected(ready.resumed);
      if (!ready.resumed && turn.place.messageId) this.#accept(turn, turn.place.messageId);
      this.#resend(turn);
    }
    this.#sendAnswers();
    this.#typing.flush();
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
    } else if (code === "store_unavailable" && Date.now() - turn.sent < this.#retryFor) {
      setTimeout(() => this.#resend(turn), RESEND_AFTER);
    } else if (!turn.place.messageId) {
      this.#fail(turn, new ChatError(code, message, { field }));
    }
  }

  /** The turn is known to have this message, so bring its reply up to date. */
  #accept(turn: Turn, id: string): void {
    const steps = this.steps(id);
    const message = steps.at(-1);
    if (!message) {
      this.#fail(turn, new ChatError("lost", "the server no longer has this turn"));
      return;
    }
    const isNews = !turn.place.messageId;
    turn.update(message, steps, message.reason === null || message === this.#transcript.running);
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

  /** Open turns stay in the cursor, so that a later chat can carry them on. */
  #end(error: ChatError): void {
    if (this.error) return;
    this.error = error;
    this.status = undefined;
    this.#typing.set(undefined);
    this.#link.close();
    this.#queries.fail(error);
    this.#tools.replace([]);
    for (const { turn } of this.#open.values()) turn.settle(turn.outcome ?? error);
    this.#open.clear();
    this.#setState("closed");
  }

  #setState(state: State): void {
    this.state = state;
    for (const listener of this.#listeners) listener();
  }
}
