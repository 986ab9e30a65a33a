import { FileText, Paperclip, X } from "lucide-preact";
import { useRef } from "preact/hooks";
import type { Part } from "warmchat-client";
import { IconButton } from "../../ui/IconButton";
import { Notice } from "../../ui/Notice";
import { count } from "../../ui/words";
import type { AttachmentList } from "./attachmentList";
import { documentIn } from "./content";

function Document({ name, text }: { name: string; text: string }) {
  return (
    <details class="document">
      <summary title="Show the text that the model gets">
        <FileText size={16} aria-hidden="true" />
        <bdi>{name}</bdi>
        <small>{count(text.length)} characters</small>
      </summary>
      <pre dir="auto">{text}</pre>
    </details>
  );
}

/** A message's images and documents, or with `onRemove` their previews. */
export function Attachments({ parts, onRemove }: { parts: Part[]; onRemove?(index: number): void }) {
  if (!parts.length) return null;
  return (
    <ul class={onRemove ? "attachments previews" : "attachments"}>
      {parts.map((part, index) => {
        const document = documentIn(part);
        const label = `Remove ${document?.name ?? `image ${index + 1}`}`;
        return (
          <li key={index}>
            {part.type === "image_url" && <img src={part.image_url.url} alt={`Attachment ${index + 1}`} />}
            {document && <Document {...document} />}
            {onRemove && <IconButton icon={X} label={label} onClick={() => onRemove(index)} />}
          </li>
        );
      })}
    </ul>
  );
}

/** The file that is being read, and all that were refused. `onLeave` moves the focus from a button that is about to go. */
export function AttachStatus({ list, onLeave }: { list: AttachmentList; onLeave(): void }) {
  const leaving = (action: () => void) => () => {
    onLeave();
    action();
  };
  return (
    <>
      {list.refusals.length > 0 && (
        <Notice onDismiss={leaving(() => list.dismissRefusals())}>
          {list.refusals.map(({ file, why }, index) => (
            <span key={index} class="refusal">
              {file !== undefined && (
                <b>
                  “<bdi>{file}</bdi>” was not attached.{" "}
                </b>
              )}
              {why}
            </span>
          ))}
        </Notice>
      )}
      {list.reading && (
        <p class="aside reading">
          <span>
            Reading “<bdi>{list.reading.name}</bdi>”…
          </span>
          <button type="button" onClick={leaving(() => list.stopReading())}>
            Stop reading
          </button>
        </p>
      )}
    </>
  );
}

export function AttachButton({ onFiles }: { onFiles(files: File[]): void }) {
  const picker = useRef<HTMLInputElement>(null);
  const pick = (input: HTMLInputElement) => {
    onFiles([...(input.files ?? [])]);
    input.value = ""; // so that the same file can be picked again
  };
  return (
    <>
      <IconButton icon={Paperclip} label="Attach files" onClick={() => picker.current?.click()} />
      <input ref={picker} type="file" multiple hidden onChange={(event) => pick(event.currentTarget)} />
    </>
  );
}
