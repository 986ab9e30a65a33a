import { useRef } from "preact/hooks";
import type { Chat, Message, Status } from "warmchat-client";
import { versionsOf } from "./branches";
import { MessageView, type Moves } from "./MessageView";

interface Props {
  chat: Chat;
  path: Message[];
  edited: string | undefined;
  status: Status | undefined;
  moves: Moves;
}

export function Thread({ chat, path, edited, status, moves }: Props) {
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
            moves={latest}
          />
        );
      })}
    </>
  );
}
