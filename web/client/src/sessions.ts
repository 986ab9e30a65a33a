import { checkedId, currentToken, DEFAULT_URL, serverAddress, type TokenSource } from "./address.js";
import { ChatError } from "./errors.js";
import type { Message, SessionPage, SessionSummary, StoredSession, TextPart } from "./protocol.js";

type Metadata = Record<string, unknown>;

const sessionPath = (id: string) => `sessions/${checkedId(id, "id")}`;
const messagePath = (id: string, message: string) => `${sessionPath(id)}/messages/${checkedId(message, "message")}`;

/** The caller's stored sessions, over HTTP. */
export class Sessions {
  readonly #address: string;
  readonly #token: TokenSource | undefined;

  constructor(url: string | URL = DEFAULT_URL, { token }: { token?: TokenSource } = {}) {
    this.#address = `${serverAddress(url, "http")}/v1/`;
    this.#token = token;
  }

  /** The name that the token stands for. */
  async identity(): Promise<string> {
    return (await this.#request<{ identity: string }>("GET", "identity")).identity;
  }

  /** One page, most recently used first. Pass its `next` as `after` for the following one. `q` searches. */
  list({ q = "", limit = 50, after = "" }: { q?: string; limit?: number; after?: string } = {}): Promise<SessionPage> {
    return this.#request("GET", `sessions?${new URLSearchParams({ q, limit: String(limit), after })}`);
  }

  async get(id: string): Promise<StoredSession> {
    return this.#request("GET", sessionPath(id));
  }

  /** What `list` has of one session. */
  async summary(id: string): Promise<SessionSummary> {
    return this.#request("GET", `${sessionPath(id)}/summary`);
  }

  async rename(id: string, title: string): Promise<SessionSummary> {
    return this.#request("PATCH", sessionPath(id), { title });
  }

  async setMetadata(id: string, metadata: Metadata): Promise<SessionSummary> {
    return this.#request("PATCH", sessionPath(id), { metadata });
  }

  async delete(id: string): Promise<void> {
    await this.#request("DELETE", sessionPath(id));
  }

  /** Make a new session from the path to the message `at`, by default the head. */
  async fork(source: string, fork: { id?: string; at?: string } = {}): Promise<SessionSummary> {
    return this.#request("POST", `${sessionPath(source)}/fork`, fork);
  }

  /** Store an export, such as `get` returns, as the new session `id`. The answer names the models that this server lacks. */
  async import(id: string, exported: object): Promise<SessionSummary & { missing_models?: string[] }> {
    return this.#request("POST", `${sessionPath(id)}/import`, exported);
  }

  /** An empty value removes the field. */
  async updateMessage(
    id: string,
    message: string,
    change: { metadata?: Metadata; summary?: string },
  ): Promise<Message> {
    return this.#request("PATCH", messagePath(id, message), change);
  }

  async erase(id: string, message: string): Promise<void> {
    await this.#request("DELETE", messagePath(id, message));
  }

  /** The text part that a PDF or a text file becomes in a message. The server keeps nothing. */
  async readDocument(file: Blob, name: string, { signal }: { signal?: AbortSignal } = {}): Promise<TextPart> {
    return this.#request("POST", `documents?${new URLSearchParams({ name })}`, file, signal);
  }

  /** `sent` goes as JSON, unless it is a file. */
  async #request<Answer>(method: string, path: string, sent?: object, signal?: AbortSignal): Promise<Answer> {
    const token = await currentToken(this.#token);
    if (token && !/^[!-~]+$/.test(token)) throw new ChatError("unauthorized", "a token is ASCII with no spaces");
    const headers: HeadersInit = token ? { Authorization: `Bearer ${token}` } : {};
    const body = sent instanceof Blob ? sent : JSON.stringify(sent);
    const response = await fetch(this.#address + path, { method, headers, body, signal }).catch(() => undefined);
    const answer = await response?.json().catch(() => undefined);
    signal?.throwIfAborted();
    if (response?.ok && (answer || response.status === 204)) return answer;
    if (answer?.code) throw new ChatError(answer.code, answer.message, { field: answer.field });
    if (response?.status === 413) throw new ChatError("invalid", "it is too large for a proxy in front of the server");
    const cause = response ? `it answered ${response.status}` : "it is down, or needs --allow-origin for this page";
    throw new ChatError("unreachable", `cannot reach a warmchat server at ${this.#address}: ${cause}`);
  }
}
