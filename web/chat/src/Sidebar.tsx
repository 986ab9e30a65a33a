import { GitFork, LogOut, Pencil, SquarePen, Trash2, Upload, X } from "lucide-preact";
import { useRef, useState } from "preact/hooks";
import type { ListedSession, SessionSummary } from "warmchat-client";
import { IconButton } from "../../ui/IconButton";
import logo from "../../ui/logo.svg";
import { explain } from "../../ui/words";
import { Dialog } from "./Dialog";
import type { SessionList } from "./useSessionList";

interface Props {
  list: SessionList;
  current: string;
  onOpen(session: ListedSession): void;
  onNew(): void;
  onRename(id: string, title: string): void;
  onDelete(id: string): void;
  onImport(file: File): void;
  onSignOut: (() => void) | undefined;
  onHide(): void;
}

export const titleOf = (session: SessionSummary | undefined) => session && (session.title || "Untitled");

export function Sidebar({ list, current, onOpen, onNew, onRename, onDelete, onImport, onSignOut, onHide }: Props) {
  const [renaming, setRenaming] = useState<SessionSummary>();
  const [deleting, setDeleting] = useState<SessionSummary>();
  const picker = useRef<HTMLInputElement>(null);
  const pick = (input: HTMLInputElement) => {
    if (input.files?.[0]) onImport(input.files[0]);
    input.value = "";
  };
  return (
    <nav aria-label="Chats">
      <div class="brand">
        <img src={logo} alt="" width={22} height={22} />
        <span>warmchat</span>
        <IconButton icon={X} label="Hide chats" class="narrow" onClick={onHide} />
      </div>
      <button type="button" title="New chat (Ctrl or ⌘ + Shift + O)" onClick={onNew}>
        <SquarePen size={16} aria-hidden="true" /> New chat
      </button>
      <input
        type="search"
        dir="auto"
        aria-label="Search chats"
        title="Search chats (Ctrl or ⌘ + K)"
        placeholder="Search chats"
        value={list.query}
        onInput={(event) => list.setQuery(event.currentTarget.value)}
      />
      <ul>
        {list.matching && !list.sessions.length && (
          <li class="remark">{list.error ? explain(list.error) : "No chat has those words."}</li>
        )}
        {list.sessions.map((session) => (
          <li key={session.id}>
            <a
              href={`#${session.id}`}
              dir="auto"
              aria-current={session.id === current ? "page" : undefined}
              onClick={() => onOpen(session)}
            >
              {session.metadata?.forked_from !== undefined && <GitFork size={13} role="img" aria-label="Fork" />}
              {titleOf(session)}
              {session.message && <small dir="auto">{session.snippet}</small>}
            </a>
            <IconButton icon={Pencil} label={`Rename ${titleOf(session)}`} onClick={() => setRenaming(session)} />
            <IconButton icon={Trash2} label={`Delete ${titleOf(session)}`} onClick={() => setDeleting(session)} />
          </li>
        ))}
        {list.showMore && (
          <li>
            <button type="button" class="plain" onClick={list.showMore}>
              Show older chats
            </button>
          </li>
        )}
      </ul>
      <button type="button" class="plain" onClick={() => picker.current?.click()}>
        <Upload size={16} aria-hidden="true" /> Import a chat
      </button>
      <input
        ref={picker}
        type="file"
        accept=".json,application/json"
        hidden
        onChange={(event) => pick(event.currentTarget)}
      />
      {onSignOut && (
        <button type="button" class="plain" onClick={onSignOut}>
          <LogOut size={16} aria-hidden="true" /> Sign out
        </button>
      )}
      {renaming && (
        <Dialog
          title="Rename chat"
          action="Rename"
          onSubmit={(fields) => void onRename(renaming.id, String(fields.get("title")).trim())}
          onClose={() => setRenaming(undefined)}
        >
          <label>
            Title
            <input
              name="title"
              dir="auto"
              defaultValue={renaming.title}
              maxLength={200}
              required
              onFocus={(event) => event.currentTarget.select()}
            />
          </label>
        </Dialog>
      )}
      {deleting && (
        <Dialog
          title="Delete chat?"
          action="Delete"
          dangerous
          onSubmit={() => void onDelete(deleting.id)}
          onClose={() => setDeleting(undefined)}
        >
          <p>“{titleOf(deleting)}” will be deleted for good, with all its branches.</p>
        </Dialog>
      )}
    </nav>
  );
}
