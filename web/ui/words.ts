import { ChatError, type ErrorCode, type State } from "warmchat-client";

export const STATES: Record<State, string> = {
  connecting: "Connecting…",
  open: "Connected",
  reconnecting: "Reconnecting…",
  closed: "Disconnected",
};

export const ERASED = "This message was erased.";

const CAUSES: Partial<Record<ErrorCode, string>> = {
  busy: "A reply is still running. Stop it, or wait for it to end.",
  overloaded: "The server is too busy just now. Try again in a moment.",
  store_unavailable: "The server cannot reach its storage just now. Try again in a moment.",
  unknown_parent: "This conversation was changed somewhere else. Try again.",
  unreachable: "The server cannot be reached. Is it running?",
  not_found: "That conversation no longer exists.",
  internal: "The server ran into a fault. Its log has the cause.",
};

const LEADS: Partial<Record<ErrorCode, string>> = {
  context_overflow: "That is too long for this model",
  rate_limited: "You have reached a limit of this server",
  invalid: "That cannot be sent",
  forbidden: "That is not allowed",
  unsupported: "This server cannot do that",
};

export const count = (value: number) => Math.round(value).toLocaleString("en");

/** A model's name without its owner or folder. */
export const shortName = (model: string) => model.split(/[/\\]/).findLast(Boolean) ?? model;

/** An error as a sentence for the person at the keyboard. */
export function explain(error: unknown): string {
  const message = error instanceof Error ? error.message : String(error);
  if (error instanceof ChatError && error.field === "options.model" && error.code !== "overloaded") {
    return `That model cannot be used: ${message.replace(/^options\.model: /, "")}.`;
  }
  const sentence = message.charAt(0).toUpperCase() + message.slice(1) + (/[.?]$/.test(message) ? "" : ".");
  if (!(error instanceof ChatError)) return sentence;
  return CAUSES[error.code] ?? (LEADS[error.code] ? `${LEADS[error.code]}: ${message}.` : sentence);
}

const QUOTED_LENGTH = 60;

/** For a turn that the user took back, and that the server turns out to have. */
export function tooLate(text: string): Error {
  const characters = [...text];
  const quoted = characters.slice(0, QUOTED_LENGTH).join("") + (characters.length > QUOTED_LENGTH ? "…" : "");
  return new Error(`it was too late to take ${text ? `“${quoted}”` : "that"} back: the server had already received it`);
}

export function needsToken(error: unknown): boolean {
  return error instanceof ChatError && (error.code === "unauthorized" || error.closeCode === 4401);
}

/** Whether a chat has closed because its session was deleted. */
export function wasDeleted(error: unknown): boolean {
  return error instanceof ChatError && error.closeCode === 4404;
}
