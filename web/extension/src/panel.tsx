import { Settings2, SquarePen } from "lucide-preact";
import { render } from "preact";
import { memo } from "preact/compat";
import { useState } from "preact/hooks";
import { type Message, type Status, textOf } from "warmchat-client";
import { Announcer } from "../../ui/Announcer";
import { Answer, SourceButton, Stats } from "../../ui/Answer";
import "../../ui/base.css";
import { Composer, unsent } from "../../ui/Composer";
import "../../ui/conversation.css";
import { Folded } from "../../ui/Folded";
import { CopyButton, IconButton } from "../../ui/IconButton";
import logo from "../../ui/logo.svg";
import { ModelPicker } from "../../ui/ModelPicker";
import "../../ui/markdown/markdown.css";
import { Notice } from "../../ui/Notice";
import { Progress } from "../../ui/Progress";
import { Scroller } from "../../ui/Scroller";
import { Waiting } from "../../ui/Waiting";
import { ERASED, STATES } from "../../ui/words";
import { isChangeNote, pageIn } from "./messages";
import { PageText } from "./PageText";
import "./panel.css";
import { isOtherAccount, SETTINGS, type Settings } from "./stored";
import { useWorker } from "./useWorker";

const WELCOMES = {
  page: ["Ask about this page", "Select a passage and click the toolbar button again to ask about just that."],
  selection: ["Ask about your selection", "Only the selected text goes to your server."],
  nothing: ["Ask anything", "No text was read. To ask about this tab, click the toolbar button."],
};

interface LineProps {
  message: Message;
  status: Status | undefined;
  /** Only for a running reply, so that the other lines are not drawn again. */
  onAnswerNow: (() => void) | undefined;
}

const Line = memo(({ message, status, onAnswerNow }: LineProps) => {
  const [asSource, setAsSource] = useState(false);
  if (message.erased) return <p class="remark change">{ERASED}</p>;
  if (isChangeNote(message)) return <Folded class="change" label="The page has changed" text={textOf(message)} />;
  if (pageIn(message)) {
    return <p class="remark change">From here the model reads the page anew, without the messages above.</p>;
  }
  return message.role === "assistant" ? (
    <article class="message assistant" aria-label="Assistant" aria-busy={message.reason === null}>
      <Answer message={message} status={status} asSource={asSource} onAnswerNow={onAnswerNow} />
      <div class="actions">
        {message.reason !== null && <CopyButton text={textOf(message)} label="Copy message" />}
        {message.reason !== null && <SourceButton pressed={asSource} onChange={setAsSource} />}
        <Stats message={message} />
      </div>
    </article>
  ) : (
    <article class="message user" aria-label="You">
      <div class="bubble" dir="auto">
        {textOf(message)}
      </div>
    </article>
  );
});

/** Gives the focus back to the message box after `action`, whose button may be about to go. */
const thenType = (action: () => void) => () => {
  action();
  document.querySelector("textarea")?.focus();
};

function Panel({ tab }: { tab: string }) {
  const [draft, setDraft] = useState("");
  const [refusal, setRefusal] = useState<string>();
  const [sends, setSends] = useState(0);
  const onAccepted = (text: string, wasTakenBack: boolean) => {
    // A draft that was taken back and then changed is a new one.
    setDraft((current) => (wasTakenBack && current !== text ? current : unsent(current, text)));
    setSends((count) => count + 1);
  };
  const { view, about, messages, asking, ask, type, pick, hurry, stop, restart } = useWorker(
    tab,
    onAccepted,
    setRefusal,
  );
  const { state, status, models, problem } = view;
  const last = messages.at(-1);
  const [heading, hint] = about ? WELCOMES[about.kind] : [];
  const startNewChat = thenType(restart);
  const openOptions = () => chrome.runtime.openOptionsPage();
  return (
    <main class="conversation">
      <header>
        <div>
          <h1 dir="auto" title={about?.title}>
            {about?.title ? `${about.kind === "selection" ? "Selection from " : ""}${about.title}` : "warmchat"}
          </h1>
          <div class="subtitle">
            <p class={`state ${state}`} role="status">
              {STATES[state]}
            </p>
            {models && <ModelPicker offer={models.offer} value={models.picked} onPick={pick} />}
          </div>
        </div>
        <IconButton icon={SquarePen} label="New chat" onClick={startNewChat} />
        <IconButton icon={Settings2} label="Options" onClick={openOptions} />
      </header>
      <Scroller jumps={sends}>
        {about && <PageText about={about} />}
        {messages.map((message) => (
          <Line
            key={message.id}
            message={message}
            status={status?.turn === message.turn ? status : undefined}
            onAnswerNow={message.reason === null ? hurry : undefined}
          />
        ))}
        {!last && about && (
          <div class="welcome">
            <img src={logo} alt="" width={44} height={44} />
            <h2>{heading}</h2>
            <p aria-live="polite">
              {about.replacesDeleted ? "The earlier chat was deleted, so this is a new one." : hint}
            </p>
          </div>
        )}
      </Scroller>
      <footer class="column">
        {status?.state === "loading" && <Progress status={status} />}
        {asking !== undefined && <Waiting text={asking} status={status} onTakeBack={thenType(stop)} />}
        {about?.hasLeft && (
          <p class="aside">
            The tab has moved on, and this chat is still about the earlier page.
            <button type="button" onClick={startNewChat}>
              Read the new page
            </button>
          </p>
        )}
        {about?.isInClosedFrame && !about.hasLeft && (
          <p class="aside">
            You were in a frame from another site, which the extension may not read. To ask about text there, paste it.
          </p>
        )}
        {problem && (
          <Notice>
            {problem}
            <button type="button" onClick={openOptions}>
              Open options
            </button>
          </Notice>
        )}
        {refusal && <Notice onDismiss={() => setRefusal(undefined)}>{refusal}</Notice>}
        <Composer
          draft={draft}
          placeholder="Ask a question"
          canSend={about !== undefined && state !== "closed"}
          busy={asking !== undefined || (last?.reason === null && state !== "closed")}
          onInput={(text) => {
            setDraft(text);
            type(text);
          }}
          onSend={() => ask(draft)}
          onStop={stop}
        />
      </footer>
      <Announcer last={last} />
    </main>
  );
}

// Reloading drops all that the panel holds for the previous account, and needs no word from the worker.
chrome.storage.local.onChanged.addListener(({ [SETTINGS]: change }) => {
  if (change && isOtherAccount(change.oldValue as Settings, change.newValue as Settings)) location.reload();
});

render(<Panel tab={new URLSearchParams(location.search).get("tab") ?? ""} />, document.body);
