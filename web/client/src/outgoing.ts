import type { Codec, Data } from "./codec.js";
import type { Part } from "./content.js";
import { ChatError } from "./errors.js";
import type { Logits } from "./logits.js";
import type { ClientFrame, Message, Options, SentMessage } from "./protocol.js";

/** One user message as a string or as parts, or whole messages. */
export type Input = string | Part[] | SentMessage[];

export interface SendOptions {
  /** The message to add under. By default, the head. */
  parent?: string;
  options?: Options;
  /** False stores the messages and generates nothing. */
  reply?: boolean;
  /** Cancel a running reply first. */
  interrupt?: boolean;
  /** Stops the reply, which keeps its text. Before the turn is accepted, it makes `send` reject. */
  signal?: AbortSignal;
  /** The turn's key, by default a random one. The same key with the same `parent` and input never runs twice. */
  turn?: string;
  /** Gets each row of logits as it arrives. The chat keeps none. */
  onLogits?: (logits: Logits) => void;
}

const isParts = (input: Part[] | SentMessage[]): input is Part[] =>
  input.some((item) => "type" in Object(item) && !("role" in item));

export function inputFields(input: Input | undefined) {
  return Array.isArray(input) && !isParts(input) ? { messages: input } : { content: input };
}

/** A new version of a message, with all its flags. */
export function edited(old: Message, content: string | Part[]): SentMessage {
  const { role, tool_call_id, ephemeral, inline, metadata } = old;
  return { role, content, tool_call_id, ephemeral, inline, metadata };
}

export function checkReader({ options, onLogits }: SendOptions): void {
  for (const name of ["logits", "prompt_logits"] as const) {
    const field = `options.${name}`;
    if (options?.[name] && !onLogits) throw new ChatError("invalid", `${field}: give onLogits to read them`, { field });
  }
}

export function encode(frame: ClientFrame, codec: Codec, frameBytes: number): Data {
  let data: Data;
  try {
    data = codec.encode(frame);
  } catch (cause) {
    throw new ChatError("invalid", `cannot send this turn: ${cause}`);
  }
  const size = (typeof data === "string" ? new TextEncoder().encode(data) : data).length;
  if (size <= frameBytes) return data;
  // The server would close the socket.
  throw new ChatError("invalid", `the turn is ${size} bytes, and the server takes ${frameBytes}`);
}
