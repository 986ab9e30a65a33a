import { CodeXml } from "lucide-preact";
import type { ComponentChildren } from "preact";
import { type Message, type Status, textOf } from "warmchat-client";
import { Folded } from "./Folded";
import { IconButton } from "./IconButton";
import { Markdown } from "./markdown/Markdown";
import { Progress } from "./Progress";
import { ToolCall } from "./ToolUse";
import { count, shortName } from "./words";

/** What it cost to make a reply. */
export function Stats({ message: { usage, timing, model, reason } }: { message: Message }) {
  // A reply that was stopped before its first token may never have read its prompt.
  if (!usage || !timing || (reason === "cancelled" && !usage.completion_tokens)) return null;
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
      {model && (
        <span class="model" title={model}>
          {shortName(model)}
        </span>
      )}
    </p>
  );
}

export function SourceButton({ pressed, onChange }: { pressed: boolean; onChange(pressed: boolean): void }) {
  return (
    <span data-stays>
      <IconButton icon={CodeXml} label="Show source" pressed={pressed} onClick={() => onChange(!pressed)} />
    </span>
  );
}

/** What the reader can do about a reply that has filled the context. */
const WAYS_ON = {
  continue: "Press Continue, and older parts of the chat will give way.",
  askForLess: "Ask for a shorter answer, or for one part at a time.",
  none: "",
};

export type WayOn = keyof typeof WAYS_ON;

function remarks({ reason, detached, context_full, dropped, window }: Message, wayOn: WayOn): string {
  const all = [
    reason === "cancelled" &&
      (detached ? "Stopped, because no tab was connected to this chat for too long." : "Stopped."),
    reason === "length" &&
      (context_full ? "Stopped, because the model’s context is full." : "Reached the token limit."),
    context_full && WAYS_ON[wayOn],
    dropped && !window?.summary && `The oldest ${dropped} messages did not fit the model’s context.`,
    window?.cleared && "The oldest tool results did not fit the model’s context.",
  ];
  return all.filter(Boolean).join(" ");
}

interface Props {
  message: Message;
  status?: Status;
  /** The text exactly as the model wrote it. */
  asSource: boolean;
  /** What to suggest if the reply has filled the context. */
  wayOn?: WayOn;
  onAnswerNow: (() => void) | undefined;
  /** Shown in place of the text. */
  children?: ComponentChildren;
}

/** A reply's text, with its progress while it has none, and how it ended. */
export function Answer({ message, status, asSource, wayOn = "askForLess", onAnswerNow, children }: Props) {
  const text = textOf(message);
  const remark = remarks(message, wayOn);
  const isReasoning = message.reason === null && !text && !message.partial_calls;
  return (
    <>
      {message.reasoning?.trim() && (
        <div class="thought">
          <Folded class="reasoning" label={isReasoning ? "Reasoning…" : "Reasoning"} text={message.reasoning} />
          {isReasoning && (
            <button type="button" onClick={onAnswerNow}>
              Answer now
            </button>
          )}
        </div>
      )}
      {asSource ? (
        <pre class="source" dir="auto">
          {text}
        </pre>
      ) : (
        (children ?? <Markdown text={text} />)
      )}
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
