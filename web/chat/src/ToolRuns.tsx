import type { Chat, ToolRun } from "warmchat-client";

const PROGRESS = { running: "is running…", done: "has finished.", failed: "failed.", declined: "was declined." };

function Confirmation({ run, onAnswer }: { run: ToolRun; onAnswer(allow: boolean): void }) {
  return (
    <fieldset class="aside confirmation" aria-label={`Run ${run.name}?`} disabled={run.allow !== undefined}>
      <div role="status">
        Run <code>{run.name}</code>?<pre dir="ltr">{run.arguments}</pre>
      </div>
      <button type="button" onClick={() => onAnswer(false)}>
        No
      </button>
      <button type="button" class="primary" onClick={() => onAnswer(true)}>
        Yes
      </button>
    </fieldset>
  );
}

/** The calls that the server is making now, with a question for each one that waits for the user. */
export function ToolRuns({ chat }: { chat: Chat }) {
  const calls = chat.messages.get(chat.head)?.tool_calls ?? [];
  const runs = chat.tools.filter((run) => calls.some(({ id }) => id === run.call));
  return (
    <>
      {runs.map((run) =>
        run.status === "confirm" ? (
          <Confirmation key={run.call} run={run} onAnswer={(allow) => chat.confirm(run.call, allow)} />
        ) : (
          <p key={run.call} class="aside" role="status">
            <span>
              <code>{run.name}</code> {PROGRESS[run.status]}
            </span>
          </p>
        ),
      )}
    </>
  );
}
