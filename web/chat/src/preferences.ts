import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import type { Options } from "warmchat-client";
import { recall, remember } from "./stored";

export interface Preferences {
  theme: "system" | "light" | "dark";
  /** For new conversations. Each conversation stores its own. */
  system: string;
  options: Options;
  readAhead: boolean;
  /** Ask for token scores, and show replies by them. */
  probabilities: boolean;
}

function load(): Preferences {
  return {
    theme: "system",
    system: "",
    options: {},
    readAhead: true,
    probabilities: false,
    ...recall<Preferences>("localStorage", "preferences"),
  };
}

export function usePreferences(): [Preferences, (preferences: Preferences) => void] {
  const [preferences, setPreferences] = useState(load);
  useEffect(() => {
    const follow = () => setPreferences(load());
    addEventListener("storage", follow);
    return () => removeEventListener("storage", follow);
  }, []);
  useLayoutEffect(() => {
    document.documentElement.dataset.theme = preferences.theme;
  }, [preferences.theme]);
  const save = (changed: Preferences) => {
    remember("localStorage", "preferences", changed);
    setPreferences(changed);
  };
  return [preferences, save];
}
