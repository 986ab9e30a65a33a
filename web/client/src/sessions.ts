import { checkedId, currentToken, DEFAULT_URL, serverAddress, type TokenSource } from "./address.js";
import { ChatError } from "./errors.js";
import type { SessionPage, SessionSummary, StoredSession } from "./protocol.js";

/** The caller's stored sessions, over HTTP. */
export class Sessions {
  readonly #address: string;
  readonly #token: TokenSource | undefined;

  constructor(url: string | URL = DEFAULT_URL, { token }: { token?: TokenSource } = {}) {
    this.#address = `${serverAddress(url, "http")}/v1/sessions`;
    this.#token = token;
  }

  /** One page, most recently used first. Pass its `next` as `after` for the following one. */
  async list({ limit = 50, after = "" }: { limit?: number; after?: string } = {}): Promise<SessionPage> {
    return (await this.#request("GET", `?${new URLSearchParams({ limit: String(limit), after })}`)).json();
  }

  async get(id: string): Promise<StoredSession> {
    return (await this.#request("GET", `/${checkedId(id, "id")}`)).json();
  }

  async rename(id: string, title: string): Promise<SessionSummary> {
    return (await this.#request("PATCH", `/${checkedId(id, "id")}`, JSON.stringify({ title }))).json();
  }

  async delete(id: string): Promise<void> {
    await this.#request("DELETE", `/${checkedId(id, "id")}`);
  }

  async #request(method: string, path: string, body?: string): Promise<Response> {
    const token = await currentToken(this.#token);
    if (token && !/^[!-~]+$/.test(token)) throw new ChatError("unauthorized", "a token is ASCII with no spaces");
    const headers: HeadersInit = token ? { Authorization: `Bearer ${token}` } : {};
    const response = await fetch(this.#address + path, { method, headers, body }).catch(() => undefined);
    if (response?.ok) return response;
    const refusal = await response?.json().catch(() => undefined);
    if (refusal?.code) throw new ChatError(refusal.code, refusal.message, { field: refusal.field });
    const cause = response ? `it answered ${response.status}` : "it is down, or needs --allow-origin for this page";
    throw new ChatError("unreachable", `cannot reach a warmchat server at ${this.#address}: ${cause}`);
  }
}
