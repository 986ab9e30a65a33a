// Everything that must outlive the worker, which Chrome may stop at any time.

import type { Reading } from "./reader";

const VERSION = 1;

export interface Settings {
  url: string;
  token: string;
  readAhead: boolean;
}

export interface Page extends Reading {
  /** It changes with the text. */
  id: string;
}

/** What a tab's panel is chatting about. There is no page where Chrome lets no extension read. */
export interface Topic {
  session: string;
  page?: Page;
  replacesDeleted?: boolean;
}

export const SETTINGS = "settings";
export const DEFAULTS: Settings = { url: "ws://127.0.0.1:8000", token: "", readAhead: true };

export const topicName = (tab: number) => `topic.${tab}`;

export async function loadSettings(): Promise<Settings> {
  const { settings } = await chrome.storage.local.get<{ settings?: Settings & { version: number } }>(SETTINGS);
  if (settings && settings.version !== VERSION) throw new Error("the options were saved by a newer version");
  return settings ?? DEFAULTS;
}

/** Whether the chats that were made with one are somebody else's, or another server's, under the other. */
export const isOtherAccount = (one = DEFAULTS, other = DEFAULTS) => one.url !== other.url || one.token !== other.token;

/** Runs one change at a time, across the worker and the extension's pages. */
const exclusively = <T>(change: () => Promise<T>) => navigator.locks.request("storage", change);

/** With another token or server, every tab's topic and the picked model are forgotten. */
export function saveSettings(settings: Settings): Promise<void> {
  return exclusively(async () => {
    if (isOtherAccount(await loadSettings(), settings)) {
      await chrome.storage.session.clear();
      await chrome.storage.local.remove("model");
    }
    await chrome.storage.local.set({ [SETTINGS]: { version: VERSION, ...settings } });
  });
}

/** The model that was last picked. It is apart from the options, as a change to those makes every panel reconnect. */
export async function loadModel(): Promise<string | undefined> {
  return (await chrome.storage.local.get<{ model?: string }>("model")).model;
}

export function saveModel(model: string): Promise<void> {
  return chrome.storage.local.set({ model });
}

// Session storage is in memory, and is emptied when the extension is updated, so a topic needs no version.
export async function loadTopic(tab: number): Promise<Topic | undefined> {
  return (await chrome.storage.session.get<Record<string, Topic>>(topicName(tab)))[topicName(tab)];
}

/** Saves and returns what `change` makes of the tab's topic as it is now. Nothing is saved if it returns undefined. */
export function changeTopic<T extends Topic | undefined>(tab: number, change: (topic?: Topic) => T): Promise<T> {
  return exclusively(async () => {
    const topic = change(await loadTopic(tab));
    if (topic) await chrome.storage.session.set({ [topicName(tab)]: topic });
    return topic;
  });
}
