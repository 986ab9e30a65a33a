import type { Status } from "warmchat-client";
import { count, shortName } from "./words";

function describe({ state, stage, model, done = 0, total = 0 }: Status): string {
  if (state === "loading") return `${model ? `${shortName(model)}: ` : ""}${stage ?? "Loading"}…`;
  if (state === "queued") return "Waiting for a turn…";
  return `Reading ${count(done)} of ${count(total)} tokens…`;
}

export function Progress({ status }: { status: Status }) {
  const text = describe(status);
  return (
    <div class="progress">
      <span>{text}</span>
      {status.total ? (
        <progress key="known" aria-label={text} value={status.done} max={status.total} />
      ) : (
        <progress aria-label={text} />
      )}
    </div>
  );
}
