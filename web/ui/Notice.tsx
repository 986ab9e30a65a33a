import { X } from "lucide-preact";
import type { ComponentChildren } from "preact";
import { IconButton } from "./IconButton";

export function Notice({ children, onDismiss }: { children: ComponentChildren; onDismiss?(): void }) {
  return (
    <div class="notice">
      <p role="alert">{children}</p>
      {onDismiss && <IconButton icon={X} label="Dismiss" onClick={onDismiss} />}
    </div>
  );
}
