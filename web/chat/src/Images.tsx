import { ImagePlus, X } from "lucide-preact";
import { useRef } from "preact/hooks";
import { IconButton } from "../../ui/IconButton";

/** A message's images, or with `onRemove` their previews. */
export function Images({ urls, onRemove }: { urls: string[]; onRemove?(index: number): void }) {
  if (!urls.length) return null;
  return (
    <ul class={onRemove ? "images previews" : "images"}>
      {urls.map((url, index) => (
        <li key={index}>
          <img src={url} alt={`Attachment ${index + 1}`} />
          {onRemove && <IconButton icon={X} label={`Remove image ${index + 1}`} onClick={() => onRemove(index)} />}
        </li>
      ))}
    </ul>
  );
}

export function ImageButton({ onFiles }: { onFiles(files: File[]): void }) {
  const picker = useRef<HTMLInputElement>(null);
  const pick = (input: HTMLInputElement) => {
    onFiles([...(input.files ?? [])]);
    input.value = ""; // so that the same file can be picked again
  };
  return (
    <>
      <IconButton icon={ImagePlus} label="Add images" onClick={() => picker.current?.click()} />
      <input
        ref={picker}
        type="file"
        accept="image/*"
        multiple
        hidden
        onChange={(event) => pick(event.currentTarget)}
      />
    </>
  );
}
