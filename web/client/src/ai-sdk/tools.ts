// Tools that the server runs, as the AI SDK's dynamic tools.
import type { DynamicToolUIPart, UIMessageChunk } from "ai";
import type { Chat } from "../chat.js";
import { textOf } from "../content.js";
import type { Call, Message, ToolStatus } from "../protocol.js";

function described({ id, function: { name, arguments: text } }: Call) {
  let input: unknown = text;
  try {
    input = JSON.parse(text);
  } catch {
    // A client stored this call, with arguments that are not JSON.
  }
  return { toolCallId: id, toolName: name, input, providerExecuted: true };
}

const resultOf = (call: Call, later: Message[]) => later.find(({ tool_call_id }) => tool_call_id === call.id);

/** A stored call. `later` has the messages after it. */
export function toolPart(call: Call, later: Message[]): DynamicToolUIPart {
  const result = resultOf(call, later);
  const part = { type: "dynamic-tool" as const, ...described(call) };
  return result
    ? { ...part, state: "output-available", output: textOf(result) }
    : { ...part, state: "input-available" };
}

/** Follows one turn's calls. */
export class ToolChunks {
  readonly #statuses = new Map<string, ToolStatus["status"]>();
  readonly #latest = new Map<string, UIMessageChunk["type"]>();

  /** What has changed since the last call. `steps` has the turn's messages so far. */
  news(chat: Chat, steps: Message[]): UIMessageChunk[] {
    for (const { turn, call, status } of chat.tools) if (turn === steps[0]?.turn) this.#statuses.set(call, status);
    const calls = steps.flatMap((message) => message.tool_calls ?? []);
    return calls.flatMap((call) => {
      const input: UIMessageChunk = { type: "tool-input-available", dynamic: true, ...described(call) };
      const chunk = this.#outcome(call, resultOf(call, steps)) ?? input;
      const before = this.#latest.get(call.id);
      this.#latest.set(call.id, chunk.type);
      if (before === chunk.type) return [];
      return before || chunk === input ? [chunk] : [input, chunk];
    });
  }

  #outcome({ id: toolCallId }: Call, result: Message | undefined): UIMessageChunk | undefined {
    const status = this.#statuses.get(toolCallId);
    if (status === "declined") return { type: "tool-output-denied", toolCallId };
    if (!result) {
      return status === "confirm" ? { type: "tool-approval-request", toolCallId, approvalId: toolCallId } : undefined;
    }
    if (status === "failed") return { type: "tool-output-error", toolCallId, errorText: textOf(result) || "it failed" };
    return { type: "tool-output-available", toolCallId, output: textOf(result) };
  }
}
