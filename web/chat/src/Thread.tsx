import { useRef } from "preact/hooks";
import type { Chat, Message, Status } from "warmchat-client";
import { versionsOf } from "./branches";
import { MessageView, type Moves } from "./MessageView";
import type { Scored } from "./Tokens";

interface Props {
  chat: Chat;
  path: Message[];
  edited: string | undefined;
  status: Status | undefined;
  /** The replies to show token by token, by turn. */
  scored: ReadonlyMap<string, Scored> | undefined;
  moves: Moves;
}

/** The tool whose result ends the path. */
function toolOf(path: Message[]): string | undefined {
  const calls = path.flatMap((message) => message.tool_calls ?? []);
  return calls.findLast(({ id }) => id === path.at(-1)?.tool_call_id)?.function.name;
}

export function Thread({ chat, path, edited, status, scored, moves }: Props) {
  const latest = useRef(moves);
  latest.current = moves;
  const shown = path.filter((message) => message.role !== "system");
  return (
    <>
      {shown.map((message, depth) => {
        const versions = versionsOf(chat, message);
        return (
          <MessageView
            key={depth} // not the id: the arrows keep the focus as they swap the message
            message={message}
            version={versions.indexOf(message.id)}
            versions={versions.length}
            isEdited={message.id === edited}
            isLast={depth === shown.length - 1}
            status={status?.turn === message.turn && message.reason === null ? status : undefined}
            scored={message.reason === undefined ? undefined : scored?.get(message.turn)}
            tool={message.role === "tool" ? toolOf(shown.slice(0, depth + 1)) : undefined}
            moves={latest}
          />
        );
      })}
    </>
  );
}
