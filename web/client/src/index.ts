export { randomId, type TokenSource } from "./address.js";
export type { Chat, State } from "./chat.js";
export type { Codec } from "./codec.js";
export { type ConnectOptions, connect } from "./connect.js";
export { filePart, imagePart, imagesOf, type Part, softTable, textOf, toolResult } from "./content.js";
export type { CursorStorage } from "./cursor.js";
export { ChatError, type ErrorCode } from "./errors.js";
export type { Logits } from "./logits.js";
export type { Input, SendOptions } from "./outgoing.js";
export type {
  Alternative,
  Call,
  CallPiece,
  Checked,
  Limits,
  ListedSession,
  Message,
  ModelChoice,
  Options,
  PromptScore,
  SentMessage,
  SessionPage,
  SessionSummary,
  Status,
  StoredSession,
  TokenScore,
  Tool,
} from "./protocol.js";
export type { Piece, Reply } from "./reply.js";
export { Sessions } from "./sessions.js";
export type { ToolRun } from "./tools.js";
