import { checkedId, randomId } from "./address.js";
import type { Codec, Data } from "./codec.js";
import { type Part, textOf } from "./content.js";
import type { Cursor } from "./cursor.js";
import { ChatError } from "./errors.js";
import { Link, type LinkOptions } from "./link.js";
import { OpenTurns, RESEND_AFTER } from "./openTurns.js";
import { checkReader, edited, encode, type Input, inputFields, type SendOptions } from "./outgoing.js";
import type {
  Checked,
  ClientFrame,
  Limits,
  Message,
  ModelChoice,
  Options,
  Ready,
  Send,
  ServerFrame,
  Status,
} from "./protocol.js";
import { endsLoad, Queries } from "./queries.js";
import type { Reply } from "./reply.js";
import { type ToolRun, ToolRuns } from "./tools.js";
import { Transcript } from "./transcript.js";
import { Typing } from "./typing.js";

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
  readonly #turns: OpenTurns;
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
    this.#turns = new OpenTurns(cursor, {
      retryFor: options.retryFor,
      transcript: () => this.#transcript,
      send: (frame) => this.#link.send(this.#codec.encode(frame)),
      shorten: (message, content) => this.#shorten(message, content),
    });
    this.restored = this.#turns.restore();
    this.#link = new Link({
      ...options,
      isExpecting: () => this.#turns.isExpecting,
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
    const { turn, reply } = await this.#turns.begin(frame);
    turn.onLogits ??= onLogits;
    if (signal) this.#turns.obey(signal, turn);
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
    return this.error ? undefined : this.#turns.running();
  }

  /** Let go of the socket. A running reply goes on for as long as the server's `--detach-timeout`. */
  close(): void {
    this.#end(new ChatError("closed", "the chat was closed"));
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

  #encode(frame: ClientFrame): Data {
    return encode(frame, this.#codec, this.limits.frame_bytes);
  }

  #sendAnswers(): void {
    for (const answer of this.#tools.answers) this.#link.send(this.#codec.encode(answer));
  }

  #handle(frame: ServerFrame): void {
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
        this.#turns.note(frame);
        if (frame.code === "store_unavailable") setTimeout(() => this.#sendAnswers(), RESEND_AFTER);
        if (!this.status || this.status.turn !== frame.turn) return;
        this.status = undefined; // the wait for a model has failed
        break;
      case "logits":
        this.#turns.note(frame);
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
        this.#turns.note(frame);
        break;
      default:
        return;
    }
    if (!this.error) this.#turns.cancelWithdrawn();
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
    this.#turns.reconnected(ready.resumed);
    this.#sendAnswers();
    this.#typing.flush();
  }

  #end(error: ChatError): void {
    if (this.error) return;
    this.error = error;
    this.status = undefined;
    this.#typing.set(undefined);
    this.#link.close();
    this.#queries.fail(error);
    this.#tools.replace([]);
    this.#turns.end(error);
    this.#setState("closed");
  }

  #setState(state: State): void {
    this.state = state;
    for (const listener of this.#listeners) listener();
  }
}
