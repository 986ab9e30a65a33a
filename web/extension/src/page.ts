import { randomId } from "warmchat-client";
import { loadTopic, type Page, saveTopic } from "./stored";

/** Runs in the page, so it can use nothing from this module. */
function readPage(): Page {
  const LONGEST = 400_000;
  const selection = getSelection()?.toString().trim();
  const whole = document.body?.innerText ?? "";
  const main = document.querySelector<HTMLElement>("main, [role=main], article")?.innerText ?? "";
  const text = selection || (main.length > whole.length / 3 ? main : whole);
  return {
    url: location.href.replace(/#[^/!]*$/, ""),
    title: document.title.slice(0, 200),
    text: text
      .replace(/\n\s*\n/g, "\n\n")
      .trim()
      .slice(0, LONGEST),
    isSelection: Boolean(selection),
  };
}

/** The click's permission can reach the page's process a moment after the click reaches us. */
async function read(tab: number, tries = 4): Promise<Page | undefined> {
  try {
    const [frame] = await chrome.scripting.executeScript({ target: { tabId: tab }, func: readPage });
    return frame?.result?.text ? frame.result : undefined;
  } catch {
    if (tries === 1) return undefined;
    await new Promise((resolve) => setTimeout(resolve, 100));
    return read(tab, tries - 1);
  }
}

/** A new page or a new selection starts a new chat. Otherwise the tab's chat goes on, with its warm cache. */
export async function takeUpPage(tab: number): Promise<void> {
  const page = await read(tab);
  const topic = await loadTopic(tab);
  const before = topic?.page;
  const isSame =
    before?.url === page?.url &&
    before?.isSelection === page?.isSelection &&
    (!page?.isSelection || page.text === before?.text);
  await saveTopic(tab, topic && isSame ? { ...topic, latest: page } : { session: randomId(), page, latest: page });
}
