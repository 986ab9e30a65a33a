import NodeSocket from "ws";
import { connect as connectWith } from "./connect.js";

export * from "./index.js";

// Node 20 has no WebSocket of its own. A snapshot holds a whole conversation, so its size is not capped.
class Socket extends NodeSocket {
  constructor(address: string, subprotocol: string) {
    super(address, subprotocol, { maxPayload: 0, perMessageDeflate: false });
  }
}

export const connect: typeof connectWith = (url, options) =>
  connectWith(url, { WebSocket: Socket as unknown as typeof WebSocket, ...options });
