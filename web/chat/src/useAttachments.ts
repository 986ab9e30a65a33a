import { useEffect, useRef, useState } from "preact/hooks";
import type { Chat } from "warmchat-client";
import { fitted, readImage } from "./shrink";

const hasFiles = (event: DragEvent) => event.dataTransfer?.types.includes("Files");

/** The images for the next message, from the file button or pasted or dropped anywhere on the page. */
export function useAttachments(chat: Chat | undefined, onProblem: (error: unknown) => void) {
  const [images, setImages] = useState<string[]>([]);
  const [changing, setChanging] = useState(0);
  const [dragging, setDragging] = useState(false);
  // Changes take turns, as scaling takes time and each depends on what is already there.
  const latest = useRef(Promise.resolve(images));
  const change = (next: (current: string[]) => string[] | Promise<string[]>) => {
    setChanging((count) => count + 1);
    latest.current = latest.current.then(async (current) => {
      let changed = current;
      try {
        changed = await next(current);
      } catch (error) {
        onProblem(error);
      }
      setImages(changed);
      setChanging((count) => count - 1);
      return changed;
    });
  };

  const add = (files: File[]) => {
    onProblem(undefined);
    if (!chat) return onProblem("images can be added once the chat has connected");
    if (!chat.images) return onProblem(`${chat.model.split("/").at(-1)} reads text only, so it cannot take images`);
    for (const file of files) change(async (all) => fitted([...all, await readImage(file)], chat.limits.frame_bytes));
  };

  useEffect(() => {
    const leaving = new AbortController();
    const until = { signal: leaving.signal };
    const onPaste = (event: ClipboardEvent) => {
      const { files, types } = event.clipboardData ?? new DataTransfer();
      // Office programs copy a picture of the selection beside its text, and the text is what was meant.
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      add([...files]);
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
      add([...(event.dataTransfer?.files ?? [])]);
    };
    addEventListener("paste", onPaste, until);
    addEventListener("dragover", onDragOver, until);
    addEventListener("dragleave", (event) => event.relatedTarget || setDragging(false), until);
    addEventListener("drop", onDrop, until);
    return () => leaving.abort();
  }, [chat]);

  return {
    images,
    /** Whether `images` is about to change. */
    changing: changing > 0,
    dragging,
    add,
    remove: (index: number) => change((current) => current.toSpliced(index, 1)),
    /** Those that were added since they were sent stay. */
    removeFirst: (count: number) => count && change((current) => current.slice(count)),
  };
}
