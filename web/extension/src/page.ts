import { randomId } from "warmchat-client";
import { wholeText } from "./excerpt";
import type * as reader from "./reader";
import { changeTopic, loadTopic, type Page, type Topic } from "./stored";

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
    return frame?.result?.length ? { ...frame.result, id: randomId() } : undefined;
  } catch {
    if (tries === 1) return undefined;
    await new Promise((resolve) => setTimeout(resolve, 100));
    return read(tab, withSelection, tries - 1);
  }
}

const isSamePlace = (one: Page | undefined, other: Page | undefined) =>
  withoutAnchor(one?.url) === withoutAnchor(other?.url) && one?.isSelection === other?.isSelection;

const hasSameText = (one: Page | undefined, other: Page | undefined) =>
  one && other && wholeText(one.sections) === wholeText(other.sections);

/** It keeps its id if its text is the same. */
const updated = (before: Page | undefined, now: Page | undefined) =>
  before && now && hasSameText(before, now) ? { ...now, id: before.id } : now;

/** A new page or a new selection starts a new chat. Otherwise the tab's chat goes on, with its warm cache. */
export async function takeUpPage(tab: number): Promise<void> {
  const page = await read(tab, true);
  await changeTopic(tab, (topic) => {
    const goesOn = topic && isSamePlace(topic.page, page) && (!page?.isSelection || hasSameText(topic.page, page));
    return goesOn ? { ...topic, page: updated(topic.page, page) } : { session: randomId(), page };
  });
}

/** A new chat about whatever the tab shows now. */
export async function startAfresh(tab: number): Promise<void> {
  const page = await read(tab, true, 1);
  await changeTopic(tab, () => ({ session: randomId(), page }));
}

/** Gives the tab a topic if it has none, as after a change of account. */
export async function ensureTopic(tab: number): Promise<Topic> {
  const stored = await loadTopic(tab);
  if (stored) return stored;
  const page = await read(tab, true);
  return changeTopic(tab, (topic) => topic ?? { session: randomId(), page });
}

/** Changes a topic, unless the tab has another chat by now. */
export async function amendTopic(tab: number, session: string, fields: Partial<Topic>): Promise<void> {
  await changeTopic(tab, (topic) => (topic?.session === session ? { ...topic, ...fields } : undefined));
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
