// Unsent images, which are too large for a tab's own storage. IndexedDB outlives the tab, so they are encrypted with a
// key that only the tab has. Once it has closed they are unreadable, and a later visit removes them.

// Not the browser's own ciphers, which a page lacks unless it is served over HTTPS or from this machine.
import { xchacha20poly1305 } from "@noble/ciphers/chacha.js";
import { bytesToHex, hexToBytes, managedNonce, randomBytes } from "@noble/ciphers/utils.js";
import { createStore, delMany, get, keys, set } from "idb-keyval";
import { randomId } from "warmchat-client";
import { forget, recall, remember } from "./stored";

const KEY_BYTES = 32;
const HOUR = 3_600_000;
const CLOSED_AFTER = 72 * HOUR; // of silence; a tab may only be asleep, as over a weekend
const SEEN = "seen.";

type Place = [tab: string, identity: string, session: string, id: string];

interface Tab {
  id: string;
  key: string;
}

const store = createStore("warmchat", "images");
const thisTab = () => recall<Tab>("sessionStorage", "images");
const cipherOf = ({ key }: Tab) => managedNonce(xchacha20poly1305)(hexToBytes(key));

function noteSeen(): void {
  const tab = thisTab();
  if (tab) remember("localStorage", SEEN + tab.id, Date.now());
}

async function removeWhere(isWanted: (place: Place) => boolean): Promise<void> {
  try {
    await delMany((await keys<Place>(store)).filter(isWanted), store);
  } catch {
    // Nothing was stored.
  }
}

/** Removes the images of closed tabs, and keeps showing that this one is open. Returns a function that stops that. */
export function tendImages(): () => void {
  noteSeen();
  const isStale = (name: string) => Date.now() - (recall<number>("localStorage", name) ?? 0) > CLOSED_AFTER;
  forget("localStorage", (name) => name.startsWith(SEEN) && isStale(name));
  removeWhere(([tab]) => tab !== thisTab()?.id && isStale(SEEN + tab));
  const timer = setInterval(noteSeen, HOUR);
  return () => clearInterval(timer);
}

/** Counts every tab as closed, so that the next page to load removes all the images. */
export function abandonImages(): void {
  forget("localStorage", (name) => name.startsWith(SEEN));
}

/** The images of one identity's chat. No method fails: without storage, an image lasts until the page is left. */
export class UnsentImages {
  readonly #identity: string;
  readonly #session: string;

  constructor(identity: string, session: string) {
    this.#identity = identity;
    this.#session = session;
  }

  /** Returns the id by which to load it. */
  async save(url: string): Promise<string> {
    const tab = thisTab() ?? { id: randomId(), key: bytesToHex(randomBytes(KEY_BYTES)) };
    remember("sessionStorage", "images", tab);
    noteSeen();
    const id = randomId();
    try {
      await set(this.#place(tab, id), cipherOf(tab).encrypt(new TextEncoder().encode(url)), store);
    } catch {
      // Its loss is reported if it is ever loaded.
    }
    return id;
  }

  async load(id: string): Promise<string | undefined> {
    const tab = thisTab();
    try {
      const encrypted = tab && (await get<Uint8Array>(this.#place(tab, id), store));
      return tab && encrypted && new TextDecoder().decode(cipherOf(tab).decrypt(encrypted));
    } catch {
      return undefined;
    }
  }

  remove(ids: string[]): void {
    if (ids.length) removeWhere(([, , , id]) => ids.includes(id));
  }

  /** Those of other tabs too. */
  removeAll(): Promise<void> {
    return removeWhere(([, identity, session]) => identity === this.#identity && session === this.#session);
  }

  #place(tab: Tab, id: string): Place {
    return [tab.id, this.#identity, this.#session, id];
  }
}
