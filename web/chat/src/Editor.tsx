import { useLayoutEffect, useRef } from "preact/hooks";
import type { Message, Part } from "warmchat-client";
import { isFreshEscape, TextArea } from "../../ui/Composer";
import { AttachButton, Attachments, AttachStatus } from "./Attachments";
import { type AttachmentList, useAttachments } from "./attachmentList";
import { attachmentsOf } from "./content";
import { type Edit, keptBy } from "./useDrafts";
import { useFileDrops } from "./useFileDrops";

interface Props {
  message: Message;
  edit: Edit;
  added: AttachmentList;
  onChange(edit: Edit): void;
  onFiles(files: File[]): void;
  onSend(): void;
  onCancel(): void;
}

export function Editor({ message, edit, added, onChange, onFiles, onSend, onCancel }: Props) {
  const root = useRef<HTMLDivElement>(null);
  const area = useRef<HTMLTextAreaElement>(null);
  const focus = () => area.current?.focus();
  useLayoutEffect(focus, []);
  useAttachments(added);
  const dragging = useFileDrops(onFiles, root);

  const parts = [...keptBy(edit, message), ...added.parts];
  const remove = (index: number) => {
    const part = parts[index] as Part;
    if (added.parts.includes(part)) added.remove([part]);
    else onChange({ ...edit, removed: [...edit.removed, attachmentsOf(message).indexOf(part)] });
    focus(); // its own button is about to go
  };
  const sendable = !added.changing && (edit.text.trim() !== "" || parts.length > 0);
  const submit = () => sendable && onSend();
  const onKeyDown = (event: KeyboardEvent) => {
    if (!isFreshEscape(event) || (event.target as Element).closest("dialog")) return;
    event.preventDefault(); // or it would also stop the reply
    onCancel();
  };

  return (
    // biome-ignore lint/a11y/noStaticElementInteractions: the keys come from the controls inside it
    <div ref={root} class="editor" onKeyDown={onKeyDown}>
      <AttachStatus list={added} onLeave={focus} />
      <Attachments parts={parts} onRemove={remove} />
      <TextArea
        area={area}
        value={edit.text}
        label="Edited message"
        onInput={(text) => onChange({ ...edit, text })}
        onSubmit={submit}
      />
      <div class="buttons">
        <AttachButton onFiles={onFiles} />
        <button type="button" onClick={onCancel}>
          Cancel
        </button>
        <button type="button" class="primary" disabled={!sendable} onClick={submit}>
          Send edit
        </button>
      </div>
      {dragging && <p class="drop">Drop files here, to add them to this message</p>}
    </div>
  );
}
