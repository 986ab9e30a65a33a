import { CornerDownRight, Wrench } from "lucide-preact";
import type { Call } from "warmchat-client";

export function ToolCall({ call }: { call: Call }) {
  return (
    <figure class="tool-use">
      <figcaption>
        <Wrench size={14} aria-hidden="true" /> Calls <code>{call.function.name}</code>
      </figcaption>
      <pre dir="ltr">{call.function.arguments}</pre>
    </figure>
  );
}

export function ToolResult({ name, text, isHidden }: { name: string | undefined; text: string; isHidden?: boolean }) {
  return (
    <figure class="tool-use">
      <figcaption>
        <CornerDownRight size={14} aria-hidden="true" /> Result of {name ? <code>{name}</code> : "a tool"}
        {isHidden && <span>is not shown</span>}
      </figcaption>
      {!isHidden && <pre dir="auto">{text}</pre>}
    </figure>
  );
}
