// Images are data URLs throughout, so a length is what one costs in a frame.
import { imagePart, type Part } from "warmchat-client";

const SERVER_READS = /^data:image\/(png|jpeg|webp|gif);/;
const MOST_PIXELS = 64_000_000; // the server's default limit
const LONGEST_SIDE = 2048; // of a scaled image; models look at no more
const SHORTEST_SIDE = 64;
const STEP = 0.75;
const QUALITY = 0.85;
const ROOM_FOR_TEXT = 256 * 1024;

export const isSvg = (file: File) => file.type === "image/svg+xml";

const longerSide = (image: HTMLImageElement) => Math.max(image.naturalWidth, image.naturalHeight);

async function decoded(url: string): Promise<HTMLImageElement> {
  const image = new Image();
  image.src = url;
  await image.decode();
  return image;
}

/** The browser draws a photo as its EXIF data says, so the copy is upright without any. */
function redrawn(image: HTMLImageElement, side: number): string {
  // An SVG need not have a size.
  const share = (length: number) => (length ? length / longerSide(image) : 1);
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.round(share(image.naturalWidth) * side));
  canvas.height = Math.max(1, Math.round(share(image.naturalHeight) * side));
  const pen = canvas.getContext("2d") as CanvasRenderingContext2D;
  pen.fillStyle = "white"; // JPEG has no transparency, and would make it black
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", QUALITY);
}

function shrunk(image: HTMLImageElement, length: number): string {
  let side = Math.min(LONGEST_SIDE, longerSide(image));
  do {
    const url = redrawn(image, side);
    if (url.length <= length) return url;
    side *= STEP;
  } while (side >= SHORTEST_SIDE);
  throw new Error("the images do not fit in one message to this server, even scaled down");
}

/** The file as it is if the server can read that, or else as a JPEG. */
export async function readImage(file: File): Promise<string> {
  const { url } = (await imagePart(file)).image_url;
  // A browser tells other formats by their bytes, but an SVG only by its type.
  const image = await decoded(isSvg(file) ? url.replace(/^[^;]*/, `data:${file.type}`) : url).catch(() => {
    throw new Error("it is not an image that can be sent: use PNG, JPEG, WebP or GIF");
  });
  if (isSvg(file)) return redrawn(image, LONGEST_SIDE);
  const isReadable = SERVER_READS.test(url) && image.naturalWidth * image.naturalHeight <= MOST_PIXELS;
  return isReadable ? url : shrunk(image, Number.POSITIVE_INFINITY);
}

/** Scales down the largest images until all the parts fit in one frame, with room for the typed text. */
export async function fitted(parts: Part[], frameBytes: number): Promise<Part[]> {
  const result = [...parts];
  const documents = new Blob([JSON.stringify(parts.filter((part) => part.type === "text"))]).size;
  let room = frameBytes - documents - Math.min(ROOM_FOR_TEXT, frameBytes / 4);
  const images = parts.flatMap((part, index) => (part.type === "image_url" ? { index, url: part.image_url.url } : []));
  for (const [done, { index, url }] of images.sort((one, other) => one.url.length - other.url.length).entries()) {
    const share = room / (images.length - done);
    const fitting = url.length <= share ? url : shrunk(await decoded(url), share);
    if (fitting !== url) result[index] = { type: "image_url", image_url: { url: fitting } };
    room -= fitting.length;
  }
  return result;
}
