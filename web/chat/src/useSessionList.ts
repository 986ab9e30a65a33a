import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import type { SessionSummary } from "warmchat-client";
import type { Server } from "./server";

const PAGE = 100;

export interface SessionList {
  sessions: SessionSummary[];
  /** Set if there are more than those shown. */
  showMore?(): void;
  /** Load the list again, here and in the other tabs. */
  changed(): void;
}

async function firstPages({ sessions }: Server, count: number) {
  const found = new Map<string, SessionSummary>();
  let after: string | null = "";
  for (let page = 0; page < count && after !== null; page += 1) {
    const { sessions: some, next }: Awaited<ReturnType<typeof sessions.list>> = await sessions.list({
      limit: PAGE,
      after,
    });
    for (const session of some) found.set(session.id, session);
    after = next;
  }
  return { sessions: [...found.values()], more: after !== null };
}

export function useSessionList(server: Server): SessionList {
  const [list, setList] = useState({ sessions: [] as SessionSummary[], more: false });
  const [pages, setPages] = useState(1);
  const tabs = useMemo(() => new BroadcastChannel("warmchat.sessions"), []);
  const reload = useRef(() => {});
  useEffect(() => {
    let latest = 0;
    const load = async () => {
      const request = ++latest;
      // The socket meets the same failures, and the conversation reports them.
      const loaded = await firstPages(server, pages).catch(() => undefined);
      if (loaded && request === latest) setList(loaded);
    };
    reload.current = tabs.onmessage = load;
    addEventListener("focus", load);
    load();
    return () => {
      latest += 1;
      removeEventListener("focus", load);
    };
  }, [server, pages, tabs]);
  const changed = () => {
    tabs.postMessage(null);
    reload.current();
  };
  return { sessions: list.sessions, showMore: list.more ? () => setPages(pages + 1) : undefined, changed };
}
