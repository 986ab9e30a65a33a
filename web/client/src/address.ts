import { ChatError } from "./errors.js";

export const DEFAULT_URL = "ws://127.0.0.1:8000";

/** A key or JWT, or a function that is asked each time one is needed. */
export type TokenSource = string | (() => string | undefined | Promise<string | undefined>);

export async function currentToken(source: TokenSource | undefined): Promise<string | undefined> {
  return (typeof source === "function" ? await source() : source) || undefined;
}

/** A server's address under the given scheme or its secure twin, with no closing slash or `/v1`. */
export function serverAddress(url: string | URL, scheme: "ws" | "http"): string {
  const text = String(url).trim();
  try {
    const { protocol, host, pathname } = new URL(text.includes("://") ? text : `ws://${text}`);
    const known = /^(?:ws|http)(s?):$/.exec(protocol);
    if (known) return `${scheme}${known[1]}://${host}${pathname.replace(/(\/v1)?\/*$/, "")}`;
  } catch {
    // Refused below.
  }
  throw new ChatError("invalid", `expected an address such as ${DEFAULT_URL}, got "${text}"`, { field: "url" });
}

/** A random session id or turn key. `crypto.randomUUID` is missing on pages served over plain HTTP. */
export function randomId(): string {
  return Array.from(crypto.getRandomValues(new Uint8Array(12)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function checkedId(id: string, field: string): string {
  if (/^[\w-]{1,128}$/.test(id)) return id;
  throw new ChatError("invalid", `${field}: expected 1 to 128 characters of A-Z, a-z, 0-9, _ and -`, { field });
}
