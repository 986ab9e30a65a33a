import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import type { ListedSession, SessionPage, SessionSummary } from "warmchat-client";
import type { Account } from "./account";

const PAGE = 100;
const SEARCH_AFTER = 200;

interface Loaded {
  sessions: ListedSession[];
  hasMore: boolean;
  /** The query that they match. */
  matching: string;
  /** Why the search failed. */
  error?: unknown;
}

export interface SessionList extends Omit<Loaded, "hasMore"> {
  /** The open chat, whether or not it is among `sessions`. */
  current: SessionSummary | undefined;
  query: string;
  setQuery(query: string): void;
  /** Set if there are more than those shown. */
  showMore?(): void;
  /** Load the list again, here and in the other tabs. */
  changed(): void;
}

async function firstPages({ sessions }: Account, count: number, q: string): Promise<Loaded> {
  const found = new Map<string, ListedSession>();
  let after: string | null = "";
  for (let page = 0; page < count && after !== null; page += 1) {
    const { sessions: some, next }: SessionPage = await sessions.list({ q, limit: PAGE, after });
    for (const session of some) found.set(session.id, session);
    after = next;
  }
  return { sessions: [...found.values()], hasMore: after !== null, matching: q };
}

export function useSessionList(account: Account, session: string): SessionList {
  const [list, setList] = useState<Loaded>({ sessions: [], hasMore: false, matching: "" });
  const [{ query, pages }, setWanted] = useState({ query: "", pages: 1 });
  const [unlisted, setUnlisted] = useState<SessionSummary>();
  const tabs = useMemo(() => new BroadcastChannel("warmchat.sessions"), []);
  const reload = useRef(() => {});
  const words = query.trim();

  useEffect(() => {
    let latest = 0;
    const load = async () => {
      const request = ++latest;
      // The socket meets the same failures as a plain list, and the conversation reports them.
      const failed = (error: unknown) => (words ? { sessions: [], hasMore: false, matching: words, error } : undefined);
      const loaded = await firstPages(account, pages, words).catch(failed);
      if (loaded && request === latest) setList(loaded);
    };
    reload.current = tabs.onmessage = load;
    addEventListener("focus", load);
    const timer = setTimeout(load, words ? SEARCH_AFTER : 0);
    return () => {
      latest += 1;
      clearTimeout(timer);
      removeEventListener("focus", load);
      tabs.onmessage = null;
    };
  }, [account, pages, words, tabs]);

  const listed = list.sessions.find(({ id }) => id === session);
  useEffect(() => {
    if (listed) setUnlisted(listed);
    else if (list.hasMore || list.matching) account.sessions.summary(session).then(setUnlisted, () => {});
    else setUnlisted(undefined);
  }, [list, session]);

  return {
    ...list,
    current: listed ?? (unlisted?.id === session ? unlisted : undefined),
    query,
    setQuery: (typed) => setWanted({ query: typed, pages: 1 }),
    showMore: list.hasMore ? () => setWanted({ query, pages: pages + 1 }) : undefined,
    changed: () => {
      tabs.postMessage(null);
      reload.current();
    },
  };
}
