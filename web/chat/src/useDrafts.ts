import { type PrivateStorage, useKept } from "./stored";
import { useAttachments } from "./useAttachments";

/** An unsent new version of a message. */
export interface Edit {
  text: string;
  /** The places of the attachments that it leaves out. */
  removed: number[];
  /** It was begun after its message had been erased, so it holds none of the erased text. */
  isOfErased?: boolean;
}

/** Removes a stored edit, whether or not its chat is open. */
export function forgetEdit(storage: PrivateStorage, session: string, message: string): void {
  const [edits = []] = storage.recall<[[string, Edit][]]>(`edits.${session}`) ?? [];
  const others = edits.filter(([id]) => id !== message);
  storage.remember(`edits.${session}`, others.length > 0 && [others]);
}

export type Drafts = ReturnType<typeof useDrafts>;

/** Everything that has been typed or attached in a chat, and not yet sent. */
export function useDrafts(storage: PrivateStorage, session: string, onProblem: (error: unknown) => void) {
  const [text = "", setText] = useKept<string>(storage, `draft.${session}`);
  const [edits = [], setEdits] = useKept<[string, Edit][]>(storage, `edits.${session}`);
  const [system, setSystem] = useKept<string>(storage, `system.${session}`);
  const attached = useAttachments(storage, session, onProblem);

  return {
    text,
    changeText: (next: (current: string) => string) => setText((current) => next(current ?? "") || undefined),
    attached,
    /** By the id of their message. */
    edits: new Map(edits),
    setEdit: (id: string, edit: Edit | undefined) =>
      setEdits((current = []) => {
        const others = current.filter(([other]) => other !== id);
        return edit ? [...others, [id, edit]] : others.length ? others : undefined;
      }),
    system,
    setSystem,
    isEmpty: !text && !edits.length && !attached.parts.length,
  };
}
