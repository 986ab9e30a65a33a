import type { Logits as LogitsFrame } from "./protocol.js";

/** What the model predicted for the token `id` at `position`: one value for each token of the vocabulary. */
export interface Logits {
  position: number;
  id: number;
  values: Float32Array;
}

function fromBase64(text: string): Uint8Array {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return bytes;
}

export function logitsIn({ position, id, data }: LogitsFrame): Logits {
  // MessagePack gives a view into the frame, which need not be aligned for floats.
  const bytes: Uint8Array = typeof data === "string" ? fromBase64(data) : data;
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const values = new Float32Array(bytes.length / 4);
  for (let index = 0; index < values.length; index++) values[index] = view.getFloat32(4 * index, true);
  return { position, id, values };
}
