import type { RefObject } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";

const hasFiles = (event: DragEvent) => event.dataTransfer?.types.includes("Files");

/**
 * Takes the files that are pasted or dropped in `editor`, or without one, anywhere outside the editors.
 * Returns whether some are being dragged there.
 */
export function useFileDrops(onFiles: (files: File[]) => void, editor?: RefObject<HTMLElement | null>): boolean {
  const [dragging, setDragging] = useState(false);
  const latest = useRef(onFiles);
  latest.current = onFiles;

  useEffect(() => {
    const leaving = new AbortController();
    const until = { signal: leaving.signal };
    const isOwn = (target: EventTarget | null) =>
      (target instanceof Element ? target.closest(".editor") : null) === (editor?.current ?? null);
    const onPaste = (event: ClipboardEvent) => {
      const { files, types } = event.clipboardData ?? new DataTransfer();
      // Office programs copy a picture of the selection beside its text, and the text is what was meant.
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      // By the focus, as the event goes to wherever text was last selected.
      if (!isOwn(document.activeElement)) return;
      event.preventDefault();
      latest.current([...files]);
    };
    const onDragOver = (event: DragEvent) => {
      if (!hasFiles(event)) return;
      event.preventDefault();
      setDragging(isOwn(event.target));
    };
    const onDrop = (event: DragEvent) => {
      if (!hasFiles(event)) return;
      event.preventDefault(); // or the browser would leave the chat for the file
      setDragging(false);
      if (isOwn(event.target)) latest.current([...(event.dataTransfer?.files ?? [])]);
    };
    addEventListener("paste", onPaste, until);
    addEventListener("dragover", onDragOver, until);
    addEventListener("dragleave", (event) => event.relatedTarget || setDragging(false), until);
    addEventListener("drop", onDrop, until);
    return () => leaving.abort();
  }, []);

  return dragging;
}
