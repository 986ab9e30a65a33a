// Browser storage can be full, or forbidden altogether. The page works without it.

import { useLayoutEffect, useState } from "preact/hooks";

const VERSION = 1;

type Area = "localStorage" | "sessionStorage";

function entry(area: Area, name: string): { version?: number; value?: unknown } {
  try {
    return JSON.parse(window[area].getItem(`warmchat.${name}`) ?? "{}") ?? {};
  } catch {
    return {};
  }
}

export function recall<Value>(area: Area, name: string): Value | undefined {
  const { version, value } = entry(area, name);
  return version === VERSION ? (value as Value) : undefined;
}

/** An empty value removes the entry. One that a newer page wrote is left alone. */
export function remember(area: Area, name: string, value: unknown): void {
  if ((entry(area, name).version ?? VERSION) > VERSION) return;
  try {
    if (value) window[area].setItem(`warmchat.${name}`, JSON.stringify({ version: VERSION, value }));
    else window[area].removeItem(`warmchat.${name}`);
  } catch {
    // It holds until the page is closed.
  }
}

/** Removes the entries whose names `isWanted` picks. */
export function forget(area: Area, isWanted: (name: string) => boolean): void {
  try {
    for (const key of Object.keys(window[area])) {
      if (key.startsWith("warmchat.") && isWanted(key.slice("warmchat.".length))) window[area].removeItem(key);
    }
  } catch {
    // Nothing was stored.
  }
}

/** One identity's entries. The first identity to come gets those with no prefix, which an older page may have left. */
export class PrivateStorage {
  readonly #area: Area;
  readonly #prefix: string;

  private constructor(area: Area, prefix: string) {
    this.#area = area;
    this.#prefix = prefix;
  }

  static open(area: Area, identity: string): PrivateStorage {
    if (!recall(area, "owner")) remember(area, "owner", identity);
    return new PrivateStorage(area, recall(area, "owner") === identity ? "" : `${JSON.stringify(identity)}.`);
  }

  recall<Value>(name: string): Value | undefined {
    return recall(this.#area, this.#prefix + name);
  }

  remember(name: string, value: unknown): void {
    remember(this.#area, this.#prefix + name, value);
  }

  /** Removes a chat's entries, whose names end with its id. */
  forgetChat(session: string): void {
    const names = new RegExp(`^[\\w-]+\\.${session}$`);
    forget(this.#area, (name) => name.startsWith(this.#prefix) && names.test(name.slice(this.#prefix.length)));
  }
}

/** State that outlives a reload, and a visit to another chat. */
export function useKept<Value>(storage: PrivateStorage, name: string) {
  const [value, setValue] = useState(() => storage.recall<[Value]>(name)?.[0]);
  useLayoutEffect(() => storage.remember(name, value !== undefined && [value]), [name, value]);
  return [value, setValue] as const;
}
