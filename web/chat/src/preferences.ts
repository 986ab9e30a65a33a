import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import type { Options } from "warmchat-client";
import type { PrivateStorage } from "./stored";

export interface Preferences {
  theme: "system" | "light" | "dark";
  /** These two are for new conversations. Each conversation stores its own. */
  system: string;
  model: string;
  options: Options;
  readAhead: boolean;
  /** Ask for token scores, and show replies by them. */
  probabilities: boolean;
}

export type SavePreferences = (changes: Partial<Preferences>) => void;

const DEFAULTS: Preferences = {
  theme: "system",
  system: "",
  model: "",
  options: {},
  readAhead: true,
  probabilities: false,
};

export function usePreferences(storage: PrivateStorage): [Preferences, SavePreferences] {
  const load = () => ({ ...DEFAULTS, ...storage.recall<Preferences>("preferences") });
  const [preferences, setPreferences] = useState(load);

  useEffect(() => {
    const follow = () => setPreferences(load());
    addEventListener("storage", follow);
    return () => removeEventListener("storage", follow);
  }, []);

  useLayoutEffect(() => {
    document.documentElement.dataset.theme = preferences.theme;
  }, [preferences.theme]);

  const save: SavePreferences = (changes) =>
    setPreferences((current) => {
      const changed = { ...current, ...changes };
      storage.remember("preferences", changed);
      return changed;
    });
  return [preferences, save];
}
