import type { ClientFrame, ServerFrame } from "./protocol.js";

export type Data = string | Uint8Array<ArrayBuffer>;

export interface Codec {
  subprotocol: string;
  encode(frame: ClientFrame): Data;
  decode(data: string | ArrayBuffer): ServerFrame;
}

export const json: Codec = {
  subprotocol: "warmchat.v1.json",
  encode: (frame) =>
    JSON.stringify(frame, (name, value) => {
      // It would become null, which the server reads as an option left out.
      if (typeof value === "number" && !Number.isFinite(value)) throw new TypeError(`${name} is ${value}`);
      return value;
    }),
  decode: (data) => JSON.parse(data as string),
};
