import { useEffect, useState } from "preact/hooks";
import { Announcer } from "../../ui/Announcer";
import logo from "../../ui/logo.svg";
import { Progress } from "../../ui/Progress";
import { Scroller } from "../../ui/Scroller";
import { Waiting } from "../../ui/Waiting";
import { needsToken, wasDeleted } from "../../ui/words";
import type { Account } from "./account";
import { typedText } from "./content";
import { Header } from "./Header";
import { MessageBox } from "./MessageBox";
import { ClosedNotice, ProblemNotice } from "./Notices";
import type { Preferences, SavePreferences } from "./preferences";
import { SettingsDialog } from "./SettingsDialog";
import { Thread } from "./Thread";
import { ToolRuns } from "./ToolRuns";
import { exportChat } from "./transfer";
import { useAssistant } from "./useAssistant";
import { useBranch } from "./useBranch";
import { useChat } from "./useChat";
import { useDrafts } from "./useDrafts";
import { useHistory } from "./useHistory";
import { useModel } from "./useModel";
import { useMoves } from "./useMoves";

interface Props {
  account: Account;
  session: string;
  title: string | undefined;
  /** The message that a search has led to. */
  found: { message?: string } | undefined;
  /** The chat that this one has just been forked from. */
  forkedFrom: string | undefined;
  preferences: Preferences;
  problem: unknown;
  /** The list of chats lies over it. */
  covered: boolean;
  onPreferences: SavePreferences;
  onProblem(error: unknown): void;
  onActivity(): void;
  onForked(id: string): void;
  onRefused(error: unknown): void;
  onShowChats(): void;
}

export function Conversation({
  account,
  session,
  title,
  found,
  forkedFrom,
  preferences,
  problem,
  covered,
  ...on
}: Props) {
  const { onPreferences, onProblem } = on;
  const storage = account.tabStorage;
  const [attempts, setAttempts] = useState(0);
  const [showSettings, setShowSettings] = useState(false);
  const openSettings = () => setShowSettings(true);
  const { chat, state, status, error } = useChat(account, session, attempts);
  const drafts = useDrafts(account, session);
  const branch = useBranch(storage, session, chat, !drafts.isEmpty);
  const { path } = branch;
  const leaf = path.at(-1)?.id;
  const model = useModel({ storage, session, chat, leaf, preferences, onPreferences, onProblem });
  const assistant = useAssistant(storage, session, chat);
  const turns = useMoves({ storage, session, chat, branch, drafts, model, assistant, preferences, onProblem });
  const history = useHistory({ account, session, chat, drafts, forgetScores: turns.forgetScores, ...on });
  const { system, scored, waiting } = turns;

  const last = chat?.messages.get(chat.head);
  const running = (last?.reason === null || Boolean(chat?.tools.length)) && state !== "closed";
  const probabilities = preferences.probabilities && assistant.allows("logprobs");
  const fixedSystem = Boolean(chat?.fixedSystem || assistant.name);
  const hiddenEdit = [...drafts.edits.keys()].find(
    (id) => chat?.messages.has(id) && !path.some((each) => each.id === id),
  );

  useEffect(on.onActivity, [state, chat?.head]);
  useEffect(() => {
    if (needsToken(error)) on.onRefused(error);
  }, [error]);
  useEffect(() => {
    const id = found?.message;
    if (!id || !chat?.messages.has(id)) return;
    branch.show(id);
    requestAnimationFrame(() => document.getElementById(`message-${id}`)?.scrollIntoView());
  }, [found, chat]);

  return (
    <main class="conversation" inert={covered}>
      <Header
        title={title}
        chat={chat}
        state={state}
        model={model}
        assistant={assistant}
        probabilities={probabilities}
        onShowChats={on.onShowChats}
        onProbabilities={(isOn) => onPreferences({ probabilities: isOn })}
        onExport={() => exportChat(account, session).catch(onProblem)}
        onSettings={openSettings}
      />
      <Scroller jumps={turns.sends}>
        {system && !fixedSystem && (
          <button type="button" class="system" title="Change the system prompt" onClick={openSettings}>
            <b>System</b> <span dir="auto">{system}</span>
          </button>
        )}
        {chat && !wasDeleted(error) && (
          <Thread
            chat={chat}
            path={path}
            edits={drafts.edits}
            status={status}
            scored={probabilities ? scored : undefined}
            wayOn={turns.wayOn}
            moves={turns.moves}
            history={history}
          />
        )}
        {probabilities && path.at(-1)?.reason && !path.at(-1)?.erased && !scored.has(path.at(-1)?.turn ?? "") && (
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
        {chat && <ToolRuns chat={chat} />}
        {waiting && (
          <Waiting
            text={waiting
              .filter(({ role }) => role === "user")
              .map(typedText)
              .join("")}
            status={status}
            onTakeBack={turns.takeBack}
          />
        )}
        {forkedFrom && !turns.sends && (
          <p class="remark forked" role="status">
            You are now in a fork. <a href={`#${forkedFrom}`}>Open the original</a>
          </p>
        )}
        {hiddenEdit && (
          <p class="aside">
            An edit on another branch has not been sent.
            <button type="button" onClick={() => branch.show(hiddenEdit)}>
              Show it
            </button>
          </p>
        )}
        {error !== undefined && <ClosedNotice error={error} onRetry={() => setAttempts(attempts + 1)} />}
        {problem !== undefined && (
          <ProblemNotice problem={problem} onDismiss={() => onProblem(undefined)} onSettings={openSettings} />
        )}
        <MessageBox
          drafts={drafts}
          destination={turns.destination}
          canSend={chat !== undefined && state !== "closed"}
          busy={running || waiting !== undefined}
          readAhead={preferences.readAhead}
          context={JSON.stringify([
            Boolean(chat),
            leaf,
            system,
            model.option,
            assistant.name,
            preferences.options,
            probabilities,
          ])}
          onReadAhead={(readAhead) => onPreferences({ readAhead })}
          onPrepare={turns.prepare}
          onSend={turns.sendDraft}
          onStop={turns.stop}
        />
      </footer>
      <Announcer last={last} />
      {showSettings && (
        <SettingsDialog
          chat={chat}
          preferences={preferences}
          system={system}
          fixedSystem={fixedSystem}
          check={chat && state === "open" ? (options) => turns.checkOptions(chat, options) : undefined}
          onSave={(changed, prompt) => {
            onPreferences(changed);
            onProblem(undefined);
            if (prompt !== undefined && (prompt !== system || !last)) drafts.setSystem(prompt);
          }}
          onClose={() => setShowSettings(false)}
        />
      )}
    </main>
  );
}
