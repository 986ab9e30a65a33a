import { Notice } from "../../ui/Notice";
import { explain, wasDeleted } from "../../ui/words";
import { explainOption } from "./optionList";

/** Why the chat has closed. */
export function ClosedNotice({ error, onRetry }: { error: unknown; onRetry(): void }) {
  return (
    <Notice>
      {wasDeleted(error) ? "This chat was deleted." : explain(error)}
      <button type="button" onClick={onRetry}>
        {wasDeleted(error) ? "Start again" : "Try again"}
      </button>
    </Notice>
  );
}

interface ProblemProps {
  problem: unknown;
  onDismiss(): void;
  onSettings(): void;
}

/** Why the last action failed. A refused option leads to the settings. */
export function ProblemNotice({ problem, onDismiss, onSettings }: ProblemProps) {
  const refusal = explainOption(problem);
  return (
    <Notice onDismiss={onDismiss}>
      {refusal?.text ?? explain(problem)}
      {refusal && (
        <button type="button" onClick={onSettings}>
          Open settings
        </button>
      )}
    </Notice>
  );
}
