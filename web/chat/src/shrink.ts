// Images are data URLs throughout, so a length is what one costs in a frame.
import { imagePart } from "warmchat-client";

const SERVER_READS = /^data:image\/(png|jpeg|webp|gif);/;
const MOST_PIXELS = 64_000_000; // the server's default limit
const LONGEST_SIDE = 2048; // of a scaled image; models look at no more
const SHORTEST_SIDE = 64;
const STEP = 0.75;
const QUALITY = 0.85;
const ROOM_FOR_TEXT = 256 * 1024;

async function decoded(url: string): Promise<HTMLImageElement> {
  const image = new Image();
  image.src = url;
  await image.decode();
  return image;
}

/** The browser draws a photo as its EXIF data says, so the copy is upright without any. */
function redrawn(image: HTMLImageElement, side: number): string {
  const scale = side / Math.max(image.naturalWidth, image.naturalHeight);
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.round(image.naturalWidth * scale));
  canvas.height = Math.max(1, Math.round(image.naturalHeight * scale));
  const pen = canvas.getContext("2d") as CanvasRenderingContext2D;
  pen.fillStyle = "white"; // JPEG has no transparency, and would make it black
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", QUALITY);
}

function shrunk(image: HTMLImageElement, length: number): string {
  let side = Math.min(LONGEST_SIDE, Math.max(image.naturalWidth, image.naturalHeight));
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
  const image = await decoded(url).catch(() => {
    throw new Error(`“${file.name}” is not an image that can be sent: use PNG, JPEG, WebP or GIF`);
  });
  const isReadable = SERVER_READS.test(url) && image.naturalWidth * image.naturalHeight <= MOST_PIXELS;
  return isReadable ? url : shrunk(image, Number.POSITIVE_INFINITY);
}

/** Scales down the largest until all fit in one frame, with room for the text. */
export async function fitted(urls: string[], frameBytes: number): Promise<string[]> {
  const result = [...urls];
  let room = frameBytes - Math.min(ROOM_FOR_TEXT, frameBytes / 4);
  const smallestFirst = [...urls.entries()].sort(([, one], [, other]) => one.length - other.length);
  for (const [done, [index, url]] of smallestFirst.entries()) {
    const share = room / (urls.length - done);
    result[index] = url.length <= share ? url : shrunk(await decoded(url), share);
    room -= result[index].length;
  }
  return result;
}
