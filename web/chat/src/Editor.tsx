import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { imagesOf, type Message, textOf } from "warmchat-client";
import { TextArea } from "../../ui/Composer";
import { Images } from "./Images";

interface Props {
  message: Message;
  onSend(text: string, images: string[]): void;
  onCancel(): void;
}

export function Editor({ message, onSend, onCancel }: Props) {
  const [draft, setDraft] = useState(textOf(message));
  const [images, setImages] = useState(imagesOf(message));
  const area = useRef<HTMLTextAreaElement>(null);
  const focus = () => area.current?.focus();
  useLayoutEffect(focus, [images]);
  const sendable = draft.trim() !== "" || images.length > 0;
  const submit = () => sendable && onSend(draft, images);
  return (
    <div class="editor">
      <Images urls={images} onRemove={(index) => setImages(images.toSpliced(index, 1))} />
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
        <button type="button" class="primary" disabled={!sendable} onClick={submit}>
          Send edit
        </button>
      </div>
    </div>
  );
}
