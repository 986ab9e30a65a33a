import type { Message, Part } from "warmchat-client";
import type { Account } from "./account";
import { useAttachments } from "./attachmentList";
import { attachmentsOf } from "./content";
import { useKept } from "./stored";

/** An unsent new version of a message. */
export interface Edit {
  text: string;
  /** The places of the attachments that it leaves out. */
  removed: number[];
  /** It was begun after its message had been erased, so it holds none of the erased text. */
  isOfErased?: boolean;
}

/** Removes a stored edit, whether or not its chat is open. */
export function forgetEdit({ tabStorage: storage, attachments }: Account, session: string, message: string): void {
  attachments.of(session, message).clear();
  const [edits = []] = storage.recall<[[string, Edit][]]>(`edits.${session}`) ?? [];
  const others = edits.filter(([id]) => id !== message);
  storage.remember(`edits.${session}`, others.length > 0 && [others]);
}

export const keptBy = ({ removed }: Edit, message: Message): Part[] =>
  attachmentsOf(message).filter((_, place) => !removed.includes(place));

export type Drafts = ReturnType<typeof useDrafts>;

/** Everything that has been typed or attached in a chat, and not yet sent. */
export function useDrafts({ tabStorage: storage, attachments }: Account, session: string) {
  const [text = "", setText] = useKept<string>(storage, `draft.${session}`);
  const [edits = [], setEdits] = useKept<[string, Edit][]>(storage, `edits.${session}`);
  const [system, setSystem] = useKept<string>(storage, `system.${session}`);
  const attached = useAttachments(attachments.of(session));

  return {
    text,
    changeText: (next: (current: string) => string) => setText((current) => next(current ?? "") || undefined),
    attached,
    /** By the id of their message. */
    edits: new Map(edits),
    /** The files that the edit of this message adds. */
    addedTo: (id: string) => attachments.of(session, id),
    setEdit: (id: string, edit: Edit | undefined) => {
      if (!edit) attachments.of(session, id).clear();
      setEdits((current = []) => {
        const others = current.filter(([other]) => other !== id);
        return edit ? [...others, [id, edit]] : others.length ? others : undefined;
      });
    },
    system,
    setSystem,
    isEmpty: !text && !edits.length && !attached.parts.length && !attached.changing,
  };
}
