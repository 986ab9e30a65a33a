import { ChevronLeft, ChevronRight, Ellipsis, Pencil, RefreshCw, StepForward } from "lucide-preact";
import type { RefObject } from "preact";
import { memo } from "preact/compat";
import { useRef, useState } from "preact/hooks";
import type { Message, Status } from "warmchat-client";
import { Answer, SourceButton, Stats, type WayOn } from "../../ui/Answer";
import { Folded } from "../../ui/Folded";
import { CopyButton, IconButton } from "../../ui/IconButton";
import { ToolResult } from "../../ui/ToolUse";
import { ERASED } from "../../ui/words";
import { Attachments } from "./Attachments";
import type { AttachmentList } from "./attachmentList";
import { attachmentsOf, typedText } from "./content";
import { Editor } from "./Editor";
import { hasMenu } from "./MessageMenu";
import { type Scored, Tokens } from "./Tokens";
import type { Edit } from "./useDrafts";
import { isUnfinished } from "./useWayOn";

export interface Moves {
  setEdit(id: string, edit: Edit | undefined): void;
  sendEdit(message: Message, edit: Edit): void;
  addedTo(id: string): AttachmentList;
  attachTo(message: Message, edit: Edit, files: File[]): void;
  regenerate(message: Message): void;
  replyTo(message: Message): void;
  carryOn(message: Message): void;
  answerNow(): void;
  showVersion(message: Message, step: number): void;
}

interface Props {
  message: Message;
  version: number;
  versions: number;
  edit: Edit | undefined;
  /** The text of the inline system messages just before it, such as the extension's note of a changed page. */
  note: string;
  isLast: boolean;
  /** The model now reads its summary in place of it and all before it. */
  isSummarised: boolean;
  status: Status | undefined;
  /** The reply to show token by token. */
  scored: Scored | undefined;
  /** For a tool's result, the tool's name. */
  tool: string | undefined;
  wayOn: WayOn;
  /** A ref, so that the messages that have not changed are not drawn again with each delta. */
  moves: RefObject<Moves>;
  /** It must stay the same function, for the same reason. */
  onMenu(menu: { id: string; anchor: Element }): void;
}

const SPEAKERS = { user: "You", assistant: "Assistant", tool: "Tool result", system: "System" };

/** Never disabled, as that would drop the keyboard's focus: they wrap round instead. */
function Arrows({ version, versions, onStep }: { version: number; versions: number; onStep(step: number): void }) {
  return (
    <span class="versions" data-stays>
      <IconButton icon={ChevronLeft} label="Previous version" onClick={() => onStep(-1)} />
      <span aria-live="polite">
        {version + 1} / {versions}
      </span>
      <IconButton icon={ChevronRight} label="Next version" onClick={() => onStep(1)} />
    </span>
  );
}

export const MessageView = memo((props: Props) => {
  const { message, version, versions, edit, note, isLast, isSummarised, status, scored, tool, wayOn, moves, onMenu } =
    props;
  const article = useRef<HTMLElement>(null);
  const [asSource, setAsSource] = useState(false);
  const text = typedText(message);
  const isReply = message.role === "assistant";
  const hasEnded = message.reason !== null;

  /** For moves that remove the control which made them. */
  const keepingFocus = (move: (all: Moves) => void) => () => {
    article.current?.focus({ preventScroll: true });
    move(moves.current);
  };

  const body = edit ? (
    <Editor
      message={message}
      edit={edit}
      added={moves.current.addedTo(message.id)}
      onFiles={(files) => moves.current.attachTo(message, edit, files)}
      onChange={(changed) => moves.current.setEdit(message.id, changed)}
      onSend={keepingFocus((all) => all.sendEdit(message, edit))}
      onCancel={keepingFocus((all) => all.setEdit(message.id, undefined))}
    />
  ) : (
    <>
      <Attachments parts={attachmentsOf(message)} />
      {isReply && (
        <Answer
          message={message}
          status={status}
          asSource={asSource}
          wayOn={wayOn}
          onAnswerNow={keepingFocus((all) => all.answerNow())}
        >
          {scored?.reply.tokens.length && !message.erased ? <Tokens key={message.id} {...scored} /> : undefined}
        </Answer>
      )}
      {message.role === "tool" && <ToolResult name={tool} text={text} isHidden={message.hidden && !text} />}
      {message.role === "user" && !message.erased && (text || typeof message.content === "string") && (
        <div class="bubble" dir="auto">
          {text}
        </div>
      )}
      {message.erased && <p class="remark">{ERASED}</p>}
      <div class="actions">
        {versions > 1 && (
          <Arrows version={version} versions={versions} onStep={(step) => moves.current.showVersion(message, step)} />
        )}
        {hasEnded && text && <CopyButton text={text} label="Copy message" />}
        {isReply && hasEnded && text && <SourceButton pressed={asSource} onChange={setAsSource} />}
        {message.role === "user" && (
          <IconButton
            icon={Pencil}
            label="Edit"
            onClick={() => moves.current.setEdit(message.id, { text, removed: [], isOfErased: message.erased })}
          />
        )}
        {isReply && hasEnded && (
          <IconButton icon={RefreshCw} label="Regenerate" onClick={keepingFocus((all) => all.regenerate(message))} />
        )}
        {isLast && isUnfinished(message) && (!message.context_full || wayOn === "continue") && (
          <IconButton icon={StepForward} label="Continue" onClick={keepingFocus((all) => all.carryOn(message))} />
        )}
        {hasMenu(message) && (
          <IconButton
            icon={Ellipsis}
            label="More actions"
            onClick={({ currentTarget }) => onMenu({ id: message.id, anchor: currentTarget })}
          />
        )}
        {isLast && message.role === "user" && !message.erased && (
          <button type="button" class="get-reply" onClick={keepingFocus((all) => all.replyTo(message))}>
            Get a reply
          </button>
        )}
        <Stats message={message} />
      </div>
    </>
  );

  return (
    <>
      {note && <Folded class="note" label="A note to the model" text={note} />}
      <article
        ref={article}
        id={`message-${message.id}`}
        class={`message ${message.role}`}
        tabIndex={-1}
        aria-label={SPEAKERS[message.role]}
        aria-busy={!hasEnded}
      >
        {body}
      </article>
      {isSummarised && message.summary && (
        <Folded class="summarised" label="The model reads a summary of everything above" text={message.summary} />
      )}
    </>
  );
});
