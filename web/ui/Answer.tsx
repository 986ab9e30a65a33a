import type { ComponentChildren } from "preact";
import { type Message, type Status, textOf } from "warmchat-client";
import { Markdown } from "./Markdown";
import { Progress } from "./Progress";
import { Reasoning } from "./Reasoning";
import { ToolCall } from "./ToolUse";

const count = (value: number) => Math.round(value).toLocaleString("en");

/** What it cost to make a reply. */
export function Stats({ message: { usage, timing } }: { message: Message }) {
  if (!usage || !timing) return null;
  const { prompt_tokens: prompt, cached_tokens: reused, completion_tokens: made } = usage;
  const first = timing.first_token_ms;
  const speed =
    first !== null && made > 1 && timing.total_ms > first && ((made - 1) * 1000) / (timing.total_ms - first);
  return (
    <p class="stats">
      <span title="Prompt tokens that were already in the cache, and those that had to be computed">
        <span class="bar" aria-hidden="true">
          <span style={{ width: `${(100 * reused) / prompt}%` }} />
        </span>
        {count(reused)} reused · {count(prompt - reused)} computed
      </span>
      {first !== null && (
        <span>first token {first < 1000 ? `${count(first)} ms` : `${(first / 1000).toFixed(1)} s`}</span>
      )}
      {speed && <span>{speed < 10 ? speed.toFixed(1) : count(speed)} tokens/s</span>}
    </p>
  );
}

function remarks({ reason, dropped }: Message): string {
  const older = dropped ? `The oldest ${dropped} messages did not fit the model’s context.` : "";
  const ending = reason === "cancelled" ? "Stopped." : reason === "length" ? "Reached the token limit." : "";
  return `${ending} ${older}`.trim();
}

interface Props {
  message: Message;
  status?: Status;
  /** Shown in place of the text. */
  children?: ComponentChildren;
}

/** A reply's text, with its progress while it has none, and how it ended. */
export function Answer({ message, status, children }: Props) {
  const text = textOf(message);
  const remark = remarks(message);
  return (
    <>
      {message.reasoning?.trim() && <Reasoning text={message.reasoning} running={message.reason === null && !text} />}
      {children ?? <Markdown text={text} />}
      {message.tool_calls?.map((call) => (
        <ToolCall key={call.id} call={call} />
      ))}
      {message.reason === null && status && <Progress status={status} />}
      {message.reason === null && !status && !text && <span class="waiting" role="img" aria-label="Replying" />}
      {message.error && <p class="remark failure">The reply failed: {message.error}.</p>}
      {remark && <p class="remark">{remark}</p>}
    </>
  );
}
