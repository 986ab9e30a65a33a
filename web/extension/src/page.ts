import { randomId } from "warmchat-client";
import type * as reader from "./reader";
import { loadTopic, type Page, saveTopic, type Topic } from "./stored";

declare const warmchatReader: typeof reader;

/** A fragment counts only where an app uses it as a path. */
const withoutAnchor = (url: string | undefined) => url?.replace(/#[^/!]*$/, "");

/** The click's permission can reach the page's process a moment after the click reaches us. */
async function read(tab: number, withSelection: boolean, tries = 4): Promise<Page | undefined> {
  const target = { tabId: tab };
  try {
    await chrome.scripting.executeScript({ target, files: ["reader.js"], injectImmediately: true });
    const func = (wanted: boolean) => warmchatReader.read(wanted);
    const [frame] = await chrome.scripting.executeScript({
      target,
      func,
      args: [withSelection],
      injectImmediately: true,
    });
    return frame?.result?.text ? { ...frame.result, id: randomId() } : undefined;
  } catch {
    if (tries === 1) return undefined;
    await new Promise((resolve) => setTimeout(resolve, 100));
    return read(tab, withSelection, tries - 1);
  }
}

const isSamePlace = (one: Page | undefined, other: Page | undefined) =>
  withoutAnchor(one?.url) === withoutAnchor(other?.url) && one?.isSelection === other?.isSelection;

/** It keeps its id if its text is the same. */
const updated = (before: Page | undefined, now: Page | undefined) =>
  before && now && before.text === now.text ? { ...now, id: before.id } : now;

/** A new page or a new selection starts a new chat. Otherwise the tab's chat goes on, with its warm cache. */
export async function takeUpPage(tab: number): Promise<void> {
  const page = await read(tab, true);
  const topic = await loadTopic(tab);
  const goesOn = topic && isSamePlace(topic.page, page) && (!page?.isSelection || page.text === topic.page?.text);
  await saveTopic(tab, goesOn ? { ...topic, page: updated(topic.page, page) } : { session: randomId(), page });
}

/** A new chat about whatever the tab shows now. */
export async function startAfresh(tab: number): Promise<void> {
  await saveTopic(tab, { session: randomId(), page: await read(tab, true, 1) });
}

/** Chrome hides the address of a tab that has gone to another site. */
export async function hasLeft(tab: number, { page }: Topic): Promise<boolean> {
  const { url } = await chrome.tabs.get(tab).catch(() => ({ url: undefined }));
  return page !== undefined && withoutAnchor(url) !== withoutAnchor(page.url);
}

/** The page as it is now, if the tab still shows it. A selection stays as it was. */
export async function refreshed(tab: number, topic: Topic): Promise<Page | undefined> {
  const before = topic.page;
  if (!before || before.isSelection || (await hasLeft(tab, topic))) return before;
  const now = await read(tab, false, 1);
  return isSamePlace(before, now) ? updated(before, now) : before;
}
