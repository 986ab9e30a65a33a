import { useEffect, useRef, useState } from "preact/hooks";
import { type Message, textOf } from "warmchat-client";

function spoken(reply: Message): string {
  const calls = (reply.tool_calls ?? []).map((call) => ` Calls ${call.function.name}.`);
  return reply.error ? "The reply failed" : textOf(reply) + calls.join("");
}

/** Reads a reply to a screen reader once, when it ends. A live region over the stream would stutter. */
export function Announcer({ last }: { last: Message | undefined }) {
  const running = useRef<string>(undefined);
  const [text, setText] = useState("");
  useEffect(() => {
    if (last?.reason === null) setText("Replying");
    else if (last?.erased) setText("");
    else if (last && last.id === running.current) setText(spoken(last));
    running.current = last?.reason === null ? last.id : undefined;
  }, [last]);
  return (
    <div class="spoken" role="status">
      {text}
    </div>
  );
}
