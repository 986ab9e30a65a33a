// Forks a chat and erases its messages, and drops the browser's own copies of what has been erased.

import { useEffect, useLayoutEffect } from "preact/hooks";
import type { Chat } from "warmchat-client";
import type { Account } from "./account";
import { type Drafts, forgetEdit } from "./useDrafts";

const ERASURES = "warmchat.erasures";

interface Given {
  account: Account;
  session: string;
  chat: Chat | undefined;
  drafts: Drafts;
  forgetScores(turn: string): void;
  onForked(id: string): void;
  onActivity(): void;
  onProblem(error: unknown): void;
}

export type HistoryActions = ReturnType<typeof useHistory>;

export function useHistory({ account, session, chat, drafts, forgetScores, onForked, onActivity, onProblem }: Given) {
  // The socket reports every erasure, whichever client asked for it.
  const erased = [...(chat?.messages.values() ?? [])].filter((message) => message.erased);
  useLayoutEffect(() => {
    for (const { id, role, turn } of erased) {
      if (!drafts.edits.get(id)?.isOfErased) drafts.setEdit(id, undefined);
      if (role === "assistant") forgetScores(turn);
    }
    if (erased.length) onActivity(); // the title, or a search's snippet, may have held the text
  }, [erased.length]);

  const fork = async (at: string) => {
    const { id, metadata } = await account.sessions.fork(session, { at });
    // The list marks a fork by this. A changed title would outlive the erasure of the message that it quotes.
    await account.sessions.setMetadata(id, { ...metadata, forked_from: session }).catch(() => {}); // it is only a mark
    onForked(id);
  };

  return {
    fork: (at: string) => fork(at).catch(onProblem),
    erase: async (message: string) => {
      await account.sessions.erase(session, message);
      onProblem(undefined); // a notice may quote the message
      const tabs = new BroadcastChannel(ERASURES);
      tabs.postMessage({ session, message });
      tabs.close();
    },
  };
}

/** A tab that shows another chat has no socket to this one, but may still store an unsent edit of the message. */
export function useErasuresInOtherTabs(account: Account): void {
  useEffect(() => {
    const tabs = new BroadcastChannel(ERASURES);
    tabs.onmessage = ({ data }) => forgetEdit(account, data.session, data.message);
    return () => tabs.close();
  }, [account]);
}
