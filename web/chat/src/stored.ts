// Browser storage can be full, or forbidden altogether. The page works without it.
import { useEffect, useState } from "preact/hooks";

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

/** State that outlives a reload of this tab. */
export function useKept<Value>(name: string) {
  const [value, setValue] = useState(() => recall<[Value]>("sessionStorage", name)?.[0]);
  useEffect(() => remember("sessionStorage", name, value !== undefined && [value]), [name, value]);
  return [value, setValue] as const;
}
