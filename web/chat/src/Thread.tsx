import { useRef } from "preact/hooks";
import type { Chat, Message, Status } from "warmchat-client";
import { versionsOf } from "./branches";
import { MessageView, type Moves } from "./MessageView";
import type { Scored } from "./Tokens";
import type { Edit } from "./useDrafts";

interface Props {
  chat: Chat;
  path: Message[];
  edits: ReadonlyMap<string, Edit>;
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

export function Thread({ chat, path, edits, status, scored, moves }: Props) {
  const latest = useRef(moves);
  latest.current = moves;
  const shown = path.filter((message) => message.role !== "system");
  const summarised = path.findLast((message) => message.reason !== undefined)?.window?.summary;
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
            edit={edits.get(message.id)}
            isSummarised={message.id === summarised}
            isLast={depth === shown.length - 1}
            status={
              status?.turn === message.turn && status.state !== "loading" && message.reason === null
                ? status
                : undefined
            }
            scored={message.reason === undefined ? undefined : scored?.get(message.turn)}
            tool={message.role === "tool" ? toolOf(shown.slice(0, depth + 1)) : undefined}
            moves={latest}
          />
        );
      })}
    </>
  );
}
