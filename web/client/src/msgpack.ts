import { decode, encode } from "@msgpack/msgpack";
import type { Codec } from "./codec.js";
import type { ServerFrame } from "./protocol.js";

/** For the `codec` option. It is a module of its own, so that JSON users do not load it. */
export const msgpack: Codec = {
  subprotocol: "warmchat.v1.msgpack",
  encode: (frame) => encode(frame, { ignoreUndefined: true }),
  decode: (data) => decode(data as ArrayBuffer) as ServerFrame,
};
