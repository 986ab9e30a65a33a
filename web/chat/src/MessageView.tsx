import { ChevronLeft, ChevronRight, Pencil, RefreshCw, StepForward } from "lucide-preact";
import type { RefObject } from "preact";
import { memo } from "preact/compat";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { type Message, type Status, textOf } from "warmchat-client";
import { Answer, Stats } from "../../ui/Answer";
import { TextArea } from "../../ui/Composer";
import { CopyButton, IconButton } from "../../ui/IconButton";

export interface Moves {
  setEdited(id: string | undefined): void;
  edit(message: Message, text: string): void;
  regenerate(message: Message): void;
  carryOn(message: Message): void;
  showVersion(message: Message, step: number): void;
}

interface Props {
  message: Message;
  version: number;
  versions: number;
  isEdited: boolean;
  isLast: boolean;
  status: Status | undefined;
  /** A ref, so that the messages that have not changed are not drawn again with each delta. */
  moves: RefObject<Moves>;
}

const SPEAKERS = { user: "You", assistant: "Assistant", tool: "Tool result", system: "System" };

function Editor({ text, onSend, onCancel }: { text: string; onSend(text: string): void; onCancel(): void }) {
  const [draft, setDraft] = useState(text);
  const area = useRef<HTMLTextAreaElement>(null);
  useLayoutEffect(() => area.current?.focus(), []);
  const submit = () => draft.trim() && onSend(draft);
  return (
    <div class="editor">
      <TextArea
        area={area}
        value={draft}
        label="Edited message"
        onInput={setDraft}
        onSubmit={submit}
        onEscape={onCancel}
      />
      <div class="buttons">
        <button type="button" onClick={onCancel}>
          Cancel
        </button>
        <button type="button" class="primary" disabled={!draft.trim()} onClick={submit}>
          Send edit
        </button>
      </div>
    </div>
  );
}

export const MessageView = memo(({ message, version, versions, isEdited, isLast, status, moves }: Props) => {
  const article = useRef<HTMLElement>(null);
  const text = textOf(message);
  const isReply = message.role === "assistant";
  /** For moves that remove the control which made them. */
  const keepingFocus = (move: (all: Moves) => void) => {
    article.current?.focus({ preventScroll: true });
    move(moves.current);
  };
  const stopEditing = () => keepingFocus((all) => all.setEdited(undefined));
  const sendEdit = (edited: string) => keepingFocus((all) => all.edit(message, edited));
  // Never disabled, as that would drop the keyboard's focus: they wrap round instead.
  const arrows = versions > 1 && (
    <span class="versions">
      <IconButton icon={ChevronLeft} label="Previous version" onClick={() => moves.current.showVersion(message, -1)} />
      <span aria-live="polite">
        {version + 1} / {versions}
      </span>
      <IconButton icon={ChevronRight} label="Next version" onClick={() => moves.current.showVersion(message, 1)} />
    </span>
  );
  return (
    <article
      ref={article}
      class={`message ${message.role}`}
      tabIndex={-1}
      aria-label={SPEAKERS[message.role]}
      aria-busy={message.reason === null}
    >
      {isEdited ? (
        <Editor text={text} onSend={sendEdit} onCancel={stopEditing} />
      ) : (
        <>
          {isReply ? (
            <Answer message={message} status={status} />
          ) : (
            <div class="bubble" dir="auto">
              {text}
            </div>
          )}
          <div class="actions">
            {arrows}
            {message.reason !== null && <CopyButton text={text} label="Copy message" />}
            {message.role === "user" && (
              <IconButton icon={Pencil} label="Edit" onClick={() => moves.current.setEdited(message.id)} />
            )}
            {isReply && message.reason !== null && (
              <IconButton
                icon={RefreshCw}
                label="Regenerate"
                onClick={() => keepingFocus((all) => all.regenerate(message))}
              />
            )}
            {isReply && message.reason !== null && isLast && text && (
              <IconButton
                icon={StepForward}
                label="Continue"
                onClick={() => keepingFocus((all) => all.carryOn(message))}
              />
            )}
            <Stats message={message} />
          </div>
        </>
      )}
    </article>
  );
});
