import { useRef, useState } from "preact/hooks";
import type { Chat, Message, Status } from "warmchat-client";
import type { WayOn } from "../../ui/Answer";
import { noteBefore, versionsOf } from "./branches";
import { EraseDialog } from "./EraseDialog";
import { MessageMenu } from "./MessageMenu";
import { MessageView, type Moves } from "./MessageView";
import type { Scored } from "./Tokens";
import type { Edit } from "./useDrafts";
import type { HistoryActions } from "./useHistory";

interface Props {
  chat: Chat;
  path: Message[];
  edits: ReadonlyMap<string, Edit>;
  status: Status | undefined;
  /** The replies to show token by token, by turn. */
  scored: ReadonlyMap<string, Scored> | undefined;
  /** For the last message, if it has filled the context. */
  wayOn: WayOn;
  moves: Moves;
  history: HistoryActions;
}

/** The tool whose result ends the path. */
function toolOf(path: Message[]): string | undefined {
  const calls = path.flatMap((message) => message.tool_calls ?? []);
  return calls.findLast(({ id }) => id === path.at(-1)?.tool_call_id)?.function.name;
}

export function Thread({ chat, path, edits, status, scored, wayOn, moves, history }: Props) {
  const latest = useRef(moves);
  latest.current = moves;
  // These are kept here by id, because a view gets another message whenever the branch changes, even from another tab.
  const [menu, setMenu] = useState<{ id: string; anchor: Element }>();
  const [erasing, setErasing] = useState<string>();
  const inMenu = menu && chat.messages.get(menu.id);
  const toErase = erasing && chat.messages.get(erasing);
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
            note={noteBefore(chat, message)}
            isSummarised={message.id === summarised}
            isLast={depth === shown.length - 1}
            status={
              status?.turn === message.turn && status.state !== "loading" && message.reason === null
                ? status
                : undefined
            }
            scored={message.reason === undefined ? undefined : scored?.get(message.turn)}
            tool={message.role === "tool" ? toolOf(shown.slice(0, depth + 1)) : undefined}
            wayOn={depth === shown.length - 1 ? wayOn : "none"}
            moves={latest}
            onMenu={setMenu}
          />
        );
      })}
      {inMenu && (
        <MessageMenu
          message={inMenu}
          anchor={menu.anchor}
          onFork={() => history.fork(inMenu.id)}
          onErase={() => setErasing(inMenu.id)}
          onClose={() => setMenu(undefined)}
        />
      )}
      {toErase && (
        <EraseDialog
          message={toErase}
          onErase={() => history.erase(toErase.id)}
          onClose={() => setErasing(undefined)}
        />
      )}
    </>
  );
}
