import type { ErrorFrame } from "./protocol.js";

export type ErrorCode =
  ErrorFrame["code"] | "unreachable" | "closed" | "lost" | "unauthorized" | "not_found" | "exists";

/** The client's one error. */
export class ChatError extends Error {
  override name = "ChatError";
  readonly code: ErrorCode;
  /** The field at fault, such as `options.top_p`. */
  readonly field: string | undefined;
  /** With the code `closed`, why the server closed the socket. */
  readonly closeCode: number | undefined;

  constructor(code: ErrorCode, message: string, details: { field?: string; closeCode?: number } = {}) {
    super(message);
    this.code = code;
    this.field = details.field;
    this.closeCode = details.closeCode;
  }
}
