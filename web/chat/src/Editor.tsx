import { useLayoutEffect, useRef } from "preact/hooks";
import type { Message } from "warmchat-client";
import { isFreshEscape, TextArea } from "../../ui/Composer";
import { Attachments } from "./Attachments";
import { attachmentsOf } from "./content";
import type { Edit } from "./useDrafts";

interface Props {
  message: Message;
  edit: Edit;
  onChange(edit: Edit): void;
  onSend(): void;
  onCancel(): void;
}

export function Editor({ message, edit, onChange, onSend, onCancel }: Props) {
  const area = useRef<HTMLTextAreaElement>(null);
  useLayoutEffect(() => area.current?.focus(), [edit.removed.length]);
  const kept = [...attachmentsOf(message).entries()].filter(([place]) => !edit.removed.includes(place));
  const remove = (index: number) => onChange({ ...edit, removed: [...edit.removed, kept[index]?.[0] ?? -1] });
  const sendable = edit.text.trim() !== "" || kept.length > 0;
  const submit = () => sendable && onSend();
  const onKeyDown = (event: KeyboardEvent) => {
    if (!isFreshEscape(event) || (event.target as Element).closest("dialog")) return;
    event.preventDefault(); // or it would also stop the reply
    onCancel();
  };

  return (
    // biome-ignore lint/a11y/noStaticElementInteractions: the keys come from the controls inside it
    <div class="editor" onKeyDown={onKeyDown}>
      <Attachments parts={kept.map(([, part]) => part)} onRemove={remove} />
      <TextArea
        area={area}
        value={edit.text}
        label="Edited message"
        onInput={(text) => onChange({ ...edit, text })}
        onSubmit={submit}
      />
      <div class="buttons">
        <button type="button" onClick={onCancel}>
          Cancel
        </button>
        <button type="button" class="primary" disabled={!sendable} onClick={submit}>
          Send edit
        </button>
      </div>
    </div>
  );
}
