import { ChevronRight } from "lucide-preact";

/** Plain text behind a label, such as the model's notes. */
export function Folded({ label, text, class: extra }: { label: string; text: string; class: string }) {
  return (
    <details class={`folded ${extra}`}>
      <summary>
        <ChevronRight size={14} aria-hidden="true" />
        {label}
      </summary>
      <p dir="auto">{text.trim()}</p>
    </details>
  );
}
