import { useEffect } from "preact/hooks";
import type { Part } from "warmchat-client";
import { Composer } from "../../ui/Composer";
import { AttachButton, Attachments, AttachStatus } from "./Attachments";
import type { Destination } from "./attach";
import { isImage } from "./content";
import type { Drafts } from "./useDrafts";
import { useFileDrops } from "./useFileDrops";

const TYPING_PAUSE = 300;

/** For the controls that go when they are used. */
const focusAttachButton = () => document.querySelector<HTMLElement>(".composer button")?.focus();

interface Props {
  drafts: Drafts;
  /** Missing until the chat has connected. */
  destination: Destination | undefined;
  canSend: boolean;
  busy: boolean;
  readAhead: boolean;
  /** It changes whenever the same input would make another prompt. */
  context: string;
  onReadAhead(isOn: boolean): void;
  onPrepare(text: string, attachments: Part[]): void;
  onSend(): void;
  onStop(): void;
}

/** Where the next message is typed, attached to and read ahead. */
export function MessageBox({ drafts, destination, canSend, busy, readAhead, context, ...on }: Props) {
  const { text, attached } = drafts;
  const add = (files: File[]) => attached.add(files, destination);
  const dragging = useFileDrops(add);

  // Every frame holds all the attachments. So text goes with documents only when typing pauses, and never with images.
  const parts = readAhead && attached.parts.length ? attached.parts : undefined;
  const typed = readAhead && !parts?.some(isImage) ? text : "";
  useEffect(() => on.onPrepare(typed, parts ?? []), [parts, parts ? "" : typed, context]);
  useEffect(() => {
    const timer = parts && typed ? setTimeout(() => on.onPrepare(typed, parts), TYPING_PAUSE) : undefined;
    return () => clearTimeout(timer);
  }, [parts, typed, context]);

  const remove = (index: number) => {
    attached.remove(attached.parts.slice(index, index + 1));
    focusAttachButton();
  };

  return (
    <>
      <AttachStatus list={attached} onLeave={focusAttachButton} />
      <Attachments parts={attached.parts} onRemove={remove} />
      <Composer
        draft={text}
        placeholder="Send a message"
        canSend={canSend && !attached.changing}
        hasAttachments={attached.parts.length > 0}
        busy={busy}
        onInput={(value) => drafts.changeText(() => value)}
        onSend={() => {
          attached.dismissRefusals();
          on.onSend();
        }}
        onStop={on.onStop}
      >
        <AttachButton onFiles={add} />
      </Composer>
      <label class="check hint">
        <input
          type="checkbox"
          role="switch"
          aria-checked={readAhead}
          checked={readAhead}
          onChange={() => on.onReadAhead(!readAhead)}
        />
        Let the server read as I type, for faster replies. It stores nothing until I send.
      </label>
      {dragging && <p class="drop">Drop files here</p>}
    </>
  );
}
