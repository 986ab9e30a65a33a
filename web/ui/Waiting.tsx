import { useEffect, useState } from "preact/hooks";
import type { Status } from "warmchat-client";

const SHOW_AFTER = 500; // nearly every turn is accepted sooner

/** A turn that the server has not accepted yet. */
export function Waiting({ text, status, onTakeBack }: { text: string; status?: Status; onTakeBack(): void }) {
  const [isLate, setIsLate] = useState(false);
  useEffect(() => {
    const timer = setTimeout(() => setIsLate(true), SHOW_AFTER);
    return () => clearTimeout(timer);
  }, []);
  if (!isLate) return null;
  return (
    <p class="aside pending">
      <span>
        Waiting for the {status?.state === "loading" ? "model" : "server"}
        {text ? ": " : "…"}
        {text && <q dir="auto">{text}</q>}
      </span>
      <button type="button" onClick={onTakeBack}>
        Take back
      </button>
    </p>
  );
}
