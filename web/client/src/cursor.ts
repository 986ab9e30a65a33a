import { ChatError } from "./errors.js";
import type { Place } from "./turn.js";

const VERSION = 1;

/** Somewhere that outlives the page or worker, such as `chrome.storage.session`. */
export interface CursorStorage {
  load(): string | null | undefined | Promise<string | null | undefined>;
  save(cursor: string): unknown;
}

/** How far the app has read. It counts text, not events, so it holds whatever becomes of the server's log. */
export class Cursor {
  readonly session: string;
  readonly #storage: CursorStorage | undefined;
  places: Place[];
  #saving: Promise<unknown> = Promise.resolve();

  private constructor(session: string, places: Place[], storage: CursorStorage | undefined) {
    this.session = session;
    this.places = places;
    this.#storage = storage;
  }

  /** A saved cursor counts if it is for `session`, or if none was asked for. */
  static async load(storage: CursorStorage | undefined, session: string | undefined, fresh: string): Promise<Cursor> {
    const text = await storage?.load();
    const saved = text ? parse(text) : undefined;
    return saved && saved.session === (session ?? saved.session)
      ? new Cursor(saved.session, saved.places, storage)
      : new Cursor(session ?? fresh, [], storage);
  }

  /** Saves are made in order. One that fails rejects only its own caller. */
  save(): Promise<unknown> {
    const storage = this.#storage;
    if (!storage) return this.#saving;
    const cursor = JSON.stringify({ version: VERSION, session: this.session, places: this.places });
    const write = () => storage.save(cursor);
    this.#saving = this.#saving.then(write, write);
    return this.#saving;
  }

  forget(place: Place): void {
    this.places = this.places.filter((other) => other !== place);
  }

  /** The app has moved on from the turns before this one. */
  forgetBefore(place: Place): void {
    this.places = this.places.slice(Math.max(0, this.places.indexOf(place)));
  }
}

function parse(text: string): { session: string; places: Place[] } {
  let saved: { version?: number; session: string; places: Place[] } | undefined;
  try {
    saved = JSON.parse(text);
  } catch {
    // Refused below.
  }
  if (saved?.version === VERSION) return saved;
  const cause =
    typeof saved?.version === "number" ? "was saved by a newer client" : "is not one that this client saved";
  throw new ChatError("invalid", `storage: the cursor ${cause}`, { field: "storage" });
}
