import { useRef, useState } from "preact/hooks";
import type { Checked, ModelChoice, Part } from "warmchat-client";
import { shortName } from "../../ui/words";
import { isImage } from "./content";
import { readDocument, requireFit } from "./documents";
import { fitted, isSvg, readImage } from "./shrink";
import type { PrivateStorage } from "./stored";

const UNKNOWN_CONTEXT = 1 << 17; // of a model that has not been downloaded

/** What a new attachment must suit. */
export interface Destination {
  model: ModelChoice;
  frameBytes: number;
  check(attachments: Part[]): Promise<Checked>;
}

async function withFile(parts: Part[], file: File, { model, frameBytes, check }: Destination): Promise<Part[]> {
  // The type goes by the file's name, and many source files are called things like "video/mp2t".
  const isPicture = /^image\/(png|jpe?g|webp|gif|avif|hei[cf]|bmp|tiff|x-icon)$/.test(file.type);
  if (model.images && (isPicture || isSvg(file))) {
    return fitted([...parts, { type: "image_url", image_url: { url: await readImage(file) } }], frameBytes);
  }
  if (isPicture) throw new Error(`${shortName(model.name)} reads text only, so it cannot take images`);
  const all = await fitted([...parts, await readDocument(file, model.context ?? UNKNOWN_CONTEXT)], frameBytes);
  await requireFit(file, check(all));
  return all;
}

/** The files for the next message. Documents outlive a reload, but images are too large for the browser's storage. */
export function useAttachments(storage: PrivateStorage, session: string, onProblem: (error: unknown) => void) {
  const [parts, setParts] = useState(() => storage.recall<Part[]>(`documents.${session}`) ?? []);
  const [changing, setChanging] = useState(0);
  // Changes take turns, as reading takes time and each depends on what is already there.
  const latest = useRef(Promise.resolve(parts));

  const change = (next: (current: Part[]) => Part[] | Promise<Part[]>) => {
    setChanging((count) => count + 1);
    latest.current = latest.current.then(async (current) => {
      let changed = current;
      try {
        changed = await next(current);
      } catch (error) {
        onProblem(error);
      }
      const documents = changed.filter((part) => !isImage(part));
      storage.remember(`documents.${session}`, documents.length > 0 && documents);
      setParts(changed);
      setChanging((count) => count - 1);
      return changed;
    });
  };

  return {
    parts,
    /** Whether `parts` is about to change. */
    changing: changing > 0,
    add: (files: File[], destination: Destination | undefined) => {
      onProblem(destination ? undefined : "files can be attached once the chat has connected");
      if (destination) for (const file of files) change((current) => withFile(current, file, destination));
    },
    remove: (gone: Part[]) => gone.length && change((current) => current.filter((part) => !gone.includes(part))),
  };
}
