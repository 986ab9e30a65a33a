import { Download, Menu, Percent, Settings2 } from "lucide-preact";
import { useEffect, useState } from "preact/hooks";
import { ChatError } from "warmchat-client";
import { Announcer } from "../../ui/Announcer";
import { Composer, unsent } from "../../ui/Composer";
import { IconButton } from "../../ui/IconButton";
import logo from "../../ui/logo.svg";
import { Notice } from "../../ui/Notice";
import { Progress } from "../../ui/Progress";
import { Scroller } from "../../ui/Scroller";
import { explain, needsToken, STATES } from "../../ui/words";
import { ImageButton, Images } from "./Images";
import type { Preferences } from "./preferences";
import { SettingsDialog } from "./SettingsDialog";
import type { Server } from "./server";
import { useKept } from "./stored";
import { Thread } from "./Thread";
import { exportChat } from "./transfer";
import { useAttachments } from "./useAttachments";
import { useChat } from "./useChat";
import { useMoves } from "./useMoves";

const DELETED = 4404;

interface Props {
  server: Server;
  session: string;
  title: string | undefined;
  preferences: Preferences;
  problem: unknown;
  /** The list of chats lies over it. */
  covered: boolean;
  onPreferences(preferences: Preferences): void;
  onProblem(error: unknown): void;
  onActivity(): void;
  onNeedsToken(): void;
  onShowChats(): void;
}

export function Conversation({ server, session, title, preferences, problem, covered, ...on }: Props) {
  const [attempts, setAttempts] = useState(0);
  const { chat, state, status, error } = useChat(server, session, attempts);
  const { path, edited, system, moves, sends, sending, scored, setSystem, say, prepare, stop } = useMoves(
    session,
    chat,
    preferences,
    on.onProblem,
  );
  const [draft = "", setDraft] = useKept<string>(`draft.${session}`);
  const attached = useAttachments(chat, on.onProblem);
  const [showSettings, setShowSettings] = useState(false);
  const last = chat?.messages.get(chat.head);
  const running = last?.reason === null && state !== "closed";
  const deleted = error instanceof ChatError && error.closeCode === DELETED;

  useEffect(on.onActivity, [state, chat?.head]);
  useEffect(() => {
    if (needsToken(error)) on.onNeedsToken();
  }, [error]);

  // Switching it off takes back what the server has. Images are read ahead alone, or each key would send them again.
  const images = preferences.readAhead && attached.images.length ? attached.images : undefined;
  const typed = preferences.readAhead && !images ? draft : "";
  useEffect(
    () => prepare(typed, images ?? []),
    [typed, images, chat, path.at(-1)?.id, system, preferences.options, preferences.probabilities],
  );

  const send = async () => {
    if (!(await say(draft, attached.images))) return;
    setDraft((current) => unsent(current ?? "", draft) || undefined);
    attached.removeFirst(attached.images.length);
  };
  const removeImage = (index: number) => {
    attached.remove(index);
    document.querySelector<HTMLElement>(".composer button")?.focus(); // its own button is about to go
  };
  const { probabilities } = preferences;
  return (
    <main class="conversation" inert={covered}>
      <header>
        <IconButton icon={Menu} label="Show chats" class="narrow" onClick={on.onShowChats} />
        <div>
          <h1 dir="auto">{title ?? "New chat"}</h1>
          <p class={`state ${state}`} role="status">
            <span>{state === "open" ? `${STATES.open} · ${chat?.model.split("/").at(-1)}` : STATES[state]}</span>
          </p>
        </div>
        <IconButton
          icon={Percent}
          label="Token probabilities"
          pressed={probabilities}
          onClick={() => on.onPreferences({ ...preferences, probabilities: !probabilities })}
        />
        <IconButton
          icon={Download}
          label="Export"
          disabled={!last}
          onClick={() => exportChat(server, session).catch(on.onProblem)}
        />
        <IconButton icon={Settings2} label="Settings" onClick={() => setShowSettings(true)} />
      </header>
      <Scroller jumps={sends}>
        {system && !chat?.fixedSystem && (
          <button type="button" class="system" title="Change the system prompt" onClick={() => setShowSettings(true)}>
            <b>System</b> <span dir="auto">{system}</span>
          </button>
        )}
        {chat && !deleted && (
          <Thread
            chat={chat}
            path={path}
            edited={edited}
            status={status}
            scored={probabilities ? scored : undefined}
            moves={moves}
          />
        )}
        {probabilities && path.at(-1)?.reason && !scored.has(path.at(-1)?.turn ?? "") && (
          <p class="remark">Token probabilities come with new replies. Regenerate this one to see them.</p>
        )}
        {!last && (chat || status) && (
          <div class="welcome">
            <img src={logo} alt="" width={44} height={44} />
            <h2>{chat ? "What’s on your mind?" : "The model is loading"}</h2>
            <p>{chat ? "The chat stays warm, so each reply starts fast." : "You can type while you wait."}</p>
          </div>
        )}
      </Scroller>
      <footer class="column">
        {status?.state === "loading" && <Progress status={status} />}
        {error !== undefined && (
          <Notice>
            {deleted ? "This chat was deleted." : explain(error)}
            <button type="button" onClick={needsToken(error) ? on.onNeedsToken : () => setAttempts(attempts + 1)}>
              {needsToken(error) ? "Enter a token" : deleted ? "Start again" : "Try again"}
            </button>
          </Notice>
        )}
        {problem !== undefined && <Notice onDismiss={() => on.onProblem(undefined)}>{explain(problem)}</Notice>}
        <Images urls={attached.images} onRemove={removeImage} />
        <Composer
          draft={draft}
          placeholder="Send a message"
          canSend={chat !== undefined && state !== "closed" && !attached.changing}
          hasImages={attached.images.length > 0}
          busy={running || sending}
          onInput={(text) => setDraft(text || undefined)}
          onSend={send}
          onStop={stop}
        >
          {chat?.images && <ImageButton onFiles={attached.add} />}
        </Composer>
        <label class="check hint">
          <input
            type="checkbox"
            role="switch"
            aria-checked={preferences.readAhead}
            checked={preferences.readAhead}
            onChange={() => on.onPreferences({ ...preferences, readAhead: !preferences.readAhead })}
          />
          Let the server read as I type, for faster replies. It stores nothing until I send.
        </label>
      </footer>
      {attached.dragging && <p class="drop">{chat?.images ? "Drop images here" : "This model cannot take images"}</p>}
      <Announcer last={last} />
      {showSettings && (
        <SettingsDialog
          chat={chat}
          preferences={preferences}
          system={system}
          onSave={(changed, prompt) => {
            on.onPreferences(changed);
            if (prompt !== undefined && (prompt !== system || !last)) setSystem(prompt);
          }}
          onClose={() => setShowSettings(false)}
        />
      )}
    </main>
  );
}
