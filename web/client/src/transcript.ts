import { textOf } from "./content.js";
import type { CallPiece, Delta, Message, TurnDone, TurnStarted } from "./protocol.js";

export const ROOT = "root";

/** One piece for each call. */
function joined(pieces: CallPiece[]): CallPiece[] {
  const calls = new Map<string, CallPiece>();
  for (const piece of pieces) {
    calls.set(piece.id, { ...piece, arguments: (calls.get(piece.id)?.arguments ?? "") + piece.arguments });
  }
  return [...calls.values()];
}

/** A conversation's tree. A message is replaced, never changed, so `===` tells whether it needs drawing again. */
export class Transcript {
  head: string;
  readonly messages = new Map<string, Message>();
  readonly children = new Map<string, string[]>();

  constructor(messages: Message[] = [], head = ROOT) {
    this.head = head;
    for (const message of messages) this.#put(message);
  }

  get running(): Message | undefined {
    const last = this.messages.get(this.head);
    return last?.reason === null ? last : undefined;
  }

  path(end: string): Message[] {
    const path = [];
    for (let message = this.messages.get(end); message; message = this.messages.get(message.parent)) path.push(message);
    return path.reverse();
  }

  apply(event: TurnStarted | Delta | TurnDone): void {
    if (event.type === "delta") {
      const reply = this.running;
      if (!reply) return;
      const reasoning = event.reasoning ? { reasoning: (reply.reasoning ?? "") + event.reasoning } : {};
      const calls = event.calls ? { partial_calls: joined([...(reply.partial_calls ?? []), ...event.calls]) } : {};
      this.#put({ ...reply, content: textOf(reply) + event.text, ...reasoning, ...calls });
      return;
    }
    for (const message of event.type === "turn.done" ? [event.message] : event.messages) {
      this.#put(message);
      this.head = message.id;
    }
  }

  #put(message: Message): void {
    if (!this.messages.has(message.id)) {
      const siblings = this.children.get(message.parent);
      if (siblings) siblings.push(message.id);
      else this.children.set(message.parent, [message.id]);
    }
    this.messages.set(message.id, message);
  }
}
