import { useLayoutEffect } from "preact/hooks";
import type { Chat } from "warmchat-client";
import { newestLeaf } from "./branches";
import { type PrivateStorage, useKept } from "./stored";

export type Branch = ReturnType<typeof useBranch>;

/**
 * The branch on show. One that is chosen holds until the next turn, wherever that comes from. While something is
 * drafted, the branch holds even then, so that the draft goes where it was written.
 */
export function useBranch(storage: PrivateStorage, session: string, chat: Chat | undefined, hasDraft: boolean) {
  const [chosen, setChosen] = useKept<{ message: string; head: string }>(storage, `branch.${session}`);
  const holds = () => chat && chosen && chat.messages.has(chosen.message) && (hasDraft || chosen.head === chat.head);
  /** As of now, which may be later than the last drawing. */
  const leaf = () => (chat && chosen && holds() ? newestLeaf(chat, chosen.message) : chat?.head);

  useLayoutEffect(() => {
    if (!chat || holds()) return;
    setChosen(hasDraft && chat.messages.size ? { message: chat.head, head: chat.head } : undefined);
  });

  return {
    leaf,
    path: chat?.history(leaf()) ?? [],
    show: (id: string) => chat && setChosen({ message: newestLeaf(chat, id), head: chat.head }),
    showHead: () => setChosen(undefined),
  };
}
