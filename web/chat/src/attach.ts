// Adds a file to a message's attachments, as an image or as a document.

import type { Checked, Limits, ModelChoice, Part, Sessions } from "warmchat-client";
import { shortName } from "../../ui/words";
import { readDocument, requireFit } from "./documents";
import { fitted, isSvg, readImage } from "./shrink";

const UNKNOWN_CONTEXT = 1 << 17; // of a model that has not been downloaded

/** What a new attachment must suit. */
export interface Destination {
  model: ModelChoice;
  limits: Limits;
  /** What an edit keeps of its message's attachments. They need room too. */
  kept: Part[];
  check(attachments: Part[]): Promise<Checked>;
}

/** Returns `parts`, some perhaps scaled down, and then the file's part. An error says why the file is refused. */
export async function withFile(
  parts: Part[],
  file: File,
  { model, limits, kept, check }: Destination,
  server: { sessions: Sessions; signal: AbortSignal },
): Promise<Part[]> {
  // The type goes by the file's name, and many source files are called things like "video/mp2t".
  const isPicture = /^image\/(png|jpe?g|webp|gif|avif|hei[cf]|bmp|tiff|x-icon)$/.test(file.type);
  if (isPicture && !model.images) throw new Error(`${shortName(model.name)} reads text only, so it cannot take images`);
  const asImage = model.images && (isPicture || isSvg(file));
  const part: Part = asImage
    ? { type: "image_url", image_url: { url: await readImage(file) } }
    : await readDocument(file, { ...server, fileBytes: limits.file_bytes, context: model.context ?? UNKNOWN_CONTEXT });
  const all = await fitted([...kept, ...parts, part], limits.frame_bytes);
  if (!asImage) await requireFit(check(all));
  return all.slice(kept.length);
}
