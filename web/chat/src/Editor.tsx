import { useLayoutEffect, useRef } from "preact/hooks";
import type { Message } from "warmchat-client";
import { TextArea } from "../../ui/Composer";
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

  return (
    <div class="editor">
      <Attachments parts={kept.map(([, part]) => part)} onRemove={remove} />
      <TextArea
        area={area}
        value={edit.text}
        label="Edited message"
        onInput={(text) => onChange({ ...edit, text })}
        onSubmit={submit}
        onEscape={onCancel}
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
