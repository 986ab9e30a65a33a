import { textOf } from "./content.js";
import type { CallPiece, Delta, Message, ToolEvent, TurnDone, TurnStarted, TurnStep } from "./protocol.js";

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

  /** The head has ended in calls that the server is making, so its turn goes on. */
  isCallingTools: boolean;

  constructor(messages: Message[] = [], head = ROOT, isCallingTools = false) {
    this.head = head;
    this.isCallingTools = isCallingTools;
    for (const message of messages) this.#put(message);
  }

  /** The head, if its turn has not ended. */
  get running(): Message | undefined {
    const last = this.messages.get(this.head);
    return last?.reason === null || this.isCallingTools ? last : undefined;
  }

  path(end: string): Message[] {
    const path = [];
    for (let message = this.messages.get(end); message; message = this.messages.get(message.parent)) path.push(message);
    return path.reverse();
  }

  /** The replies and tool results of this message's turn, in order. Without tools on the server, only itself. */
  steps(id: string): Message[] {
    const message = this.messages.get(id);
    if (!message) return [];
    const sameTurn = (other: string) => {
      const found = this.messages.get(other);
      return found?.turn === message.turn ? found : undefined;
    };
    const steps = [message];
    // What the client sent has the same turn, but no `reason`, and it comes before the first reply.
    const earlier: Message[] = [];
    for (let above = message.steps && sameTurn(message.parent); above; above = sameTurn(above.parent)) {
      earlier.unshift(above);
      if (above.reason) steps.unshift(...earlier.splice(0));
    }
    if (message.reason !== "tool_calls") return steps;
    const next = (parent: Message) => this.children.get(parent.id)?.map(sameTurn).find(Boolean);
    for (let below = next(message); below; below = next(below)) steps.push(below);
    return steps;
  }

  apply(event: TurnStarted | Delta | TurnStep | ToolEvent | TurnDone): void {
    if (event.type === "tool") {
      this.isCallingTools = true;
      return;
    }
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
    this.isCallingTools = event.type === "turn.step" && event.messages.at(-1)?.reason !== null;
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
