import { Check, Copy, type LucideIcon, TriangleAlert } from "lucide-preact";
import { useEffect, useState } from "preact/hooks";

interface Props {
  icon: LucideIcon;
  label: string;
  onClick(event: { currentTarget: HTMLButtonElement }): void;
  disabled?: boolean;
  pressed?: boolean;
  class?: string;
}

export function IconButton({ icon: Icon, label, onClick, disabled, pressed, class: extra = "" }: Props) {
  return (
    <button
      type="button"
      class={`icon ${extra}`}
      aria-label={label}
      aria-pressed={pressed}
      title={label}
      onClick={onClick}
      disabled={disabled}
    >
      <Icon size={16} aria-hidden="true" />
    </button>
  );
}

/** Pages served over plain HTTP have no `navigator.clipboard`. */
async function copy(text: string): Promise<void> {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const fill = (event: ClipboardEvent) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!copied) throw new Error("the browser refused to copy");
}

export function CopyButton({ text, label }: { text: string; label: string }) {
  const [outcome, setOutcome] = useState<"Copied" | "Could not copy">();
  useEffect(() => {
    const timer = outcome && setTimeout(() => setOutcome(undefined), 1500);
    return () => clearTimeout(timer);
  }, [outcome]);
  const onClick = () =>
    copy(text).then(
      () => setOutcome("Copied"),
      () => setOutcome("Could not copy"),
    );
  const icon = outcome ? (outcome === "Copied" ? Check : TriangleAlert) : Copy;
  return <IconButton icon={icon} label={outcome ?? label} onClick={onClick} />;
}
