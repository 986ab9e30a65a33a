import { ChevronLeft, ChevronRight, Pencil, RefreshCw, StepForward } from "lucide-preact";
import type { RefObject } from "preact";
import { memo } from "preact/compat";
import { useRef } from "preact/hooks";
import { imagesOf, type Message, type Status, textOf } from "warmchat-client";
import { Answer, Stats } from "../../ui/Answer";
import { CopyButton, IconButton } from "../../ui/IconButton";
import { ToolResult } from "../../ui/ToolUse";
import { Editor } from "./Editor";
import { Images } from "./Images";
import { type Scored, Tokens } from "./Tokens";

export interface Moves {
  setEdited(id: string | undefined): void;
  edit(message: Message, text: string, images: string[]): void;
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
  /** The reply to show token by token. */
  scored: Scored | undefined;
  /** For a tool's result, the tool's name. */
  tool: string | undefined;
  /** A ref, so that the messages that have not changed are not drawn again with each delta. */
  moves: RefObject<Moves>;
}

const SPEAKERS = { user: "You", assistant: "Assistant", tool: "Tool result", system: "System" };

export const MessageView = memo(
  ({ message, version, versions, isEdited, isLast, status, scored, tool, moves }: Props) => {
    const article = useRef<HTMLElement>(null);
    const text = textOf(message);
    const isReply = message.role === "assistant";
    /** For moves that remove the control which made them. */
    const keepingFocus = (move: (all: Moves) => void) => {
      article.current?.focus({ preventScroll: true });
      move(moves.current);
    };
    const stopEditing = () => keepingFocus((all) => all.setEdited(undefined));
    const sendEdit = (edited: string, images: string[]) => keepingFocus((all) => all.edit(message, edited, images));
    // Never disabled, as that would drop the keyboard's focus: they wrap round instead.
    const arrows = versions > 1 && (
      <span class="versions">
        <IconButton
          icon={ChevronLeft}
          label="Previous version"
          onClick={() => moves.current.showVersion(message, -1)}
        />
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
          <Editor message={message} onSend={sendEdit} onCancel={stopEditing} />
        ) : (
          <>
            <Images urls={imagesOf(message)} />
            {isReply && (
              <Answer message={message} status={status}>
                {scored?.reply.tokens.length ? <Tokens key={message.id} {...scored} /> : undefined}
              </Answer>
            )}
            {message.role === "tool" && <ToolResult name={tool} text={text} />}
            {message.role === "user" && (text || typeof message.content === "string") && (
              <div class="bubble" dir="auto">
                {text}
              </div>
            )}
            <div class="actions">
              {arrows}
              {message.reason !== null && text && <CopyButton text={text} label="Copy message" />}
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
              {isReply && message.reason !== null && isLast && (text || message.reasoning) && !message.tool_calls && (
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
  },
);
