import { useEffect, useRef, useState } from "preact/hooks";

const hasFiles = (event: DragEvent) => event.dataTransfer?.types.includes("Files");

/** Takes files that are pasted or dropped anywhere on the page. Returns whether some are being dragged over it. */
export function useFileDrops(onFiles: (files: File[]) => void): boolean {
  const [dragging, setDragging] = useState(false);
  const latest = useRef(onFiles);
  latest.current = onFiles;

  useEffect(() => {
    const leaving = new AbortController();
    const until = { signal: leaving.signal };
    const onPaste = (event: ClipboardEvent) => {
      const { files, types } = event.clipboardData ?? new DataTransfer();
      // Office programs copy a picture of the selection beside its text, and the text is what was meant.
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      latest.current([...files]);
    };
    const onDragOver = (event: DragEvent) => {
      if (!hasFiles(event)) return;
      event.preventDefault();
      setDragging(true);
    };
    const onDrop = (event: DragEvent) => {
      if (!hasFiles(event)) return;
      event.preventDefault(); // or the browser would leave the chat for the file
      setDragging(false);
      latest.current([...(event.dataTransfer?.files ?? [])]);
    };
    addEventListener("paste", onPaste, until);
    addEventListener("dragover", onDragOver, until);
    addEventListener("dragleave", (event) => event.relatedTarget || setDragging(false), until);
    addEventListener("drop", onDrop, until);
    return () => leaving.abort();
  }, []);

  return dragging;
}
