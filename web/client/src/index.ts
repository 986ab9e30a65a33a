export { randomId, type TokenSource } from "./address.js";
export type { Chat, SendOptions, State } from "./chat.js";
export type { Codec } from "./codec.js";
export { type ConnectOptions, connect } from "./connect.js";
export type { CursorStorage } from "./cursor.js";
export { ChatError, type ErrorCode } from "./errors.js";
export type {
  Limits,
  Message,
  Options,
  SentMessage,
  SessionPage,
  SessionSummary,
  Status,
  StoredSession,
  TokenScore,
} from "./protocol.js";
export type { Reply } from "./reply.js";
export { Sessions } from "./sessions.js";
export { textOf } from "./transcript.js";
