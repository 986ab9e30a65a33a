import { ChevronRight } from "lucide-preact";

/** Folded, and plain text: it is the model's notes, not its answer. */
export function Reasoning({ text, running }: { text: string; running: boolean }) {
  return (
    <details class="reasoning">
      <summary>
        <ChevronRight size={14} aria-hidden="true" />
        {running ? "Reasoning…" : "Reasoning"}
      </summary>
      <p dir="auto">{text.trim()}</p>
    </details>
  );
}
