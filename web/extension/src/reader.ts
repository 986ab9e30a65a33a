// Injected into the page, where it finds the text to chat about.

import { Readability } from "@mozilla/readability";

const LONGEST = 400_000;
const LEAST_SHARE = 0.5; // of the page's main text; an "article" with less has lost part of it
const DEEPEST_FRAME = 3;
const NAVIGATION = "nav, [role=navigation]";

export interface Reading {
  url: string;
  title: string;
  text: string;
  /** Of all the text, of which `text` may be only the start. */
  length: number;
  isSelection: boolean;
  /** The user was last in a frame that an extension may not read, where there may be a selection. */
  isInClosedFrame: boolean;
}

const isFrame = (element: Element | null): element is HTMLIFrameElement => /^i?frame$/.test(element?.localName ?? "");

/** The document that has the keyboard's focus, or null if it belongs to another site. */
function focused(outer: Document): Document | null {
  const element = outer.activeElement;
  return isFrame(element) ? element.contentDocument && focused(element.contentDocument) : outer;
}

function collapseSpaces(element: Element): void {
  for (const node of element.childNodes) if (node instanceof Text) node.data = node.data.replace(/\s+/g, " ");
}

/** A copy without what is hidden, and with line breaks in its text, as a copy has no layout to give them. */
function visibleCopy(page: Document): Document {
  const copy = page.cloneNode(true) as Document;
  const twins = copy.body.querySelectorAll("*");
  for (const [index, element] of page.body.querySelectorAll("*").entries()) {
    const { display, visibility, whiteSpace } = getComputedStyle(element);
    const twin = twins[index] as Element;
    if (!/^(pre|break-spaces)/.test(whiteSpace)) collapseSpaces(twin);
    const isHidden =
      display === "none" || visibility === "hidden" || element.matches("noscript, script, style, iframe");
    if (isHidden) twin.remove();
    else if (element.localName === "br") twin.replaceWith("\n");
    else if (display === "table-cell") twin.append("\t");
    else if (!/^(inline|contents|ruby|math)/.test(display)) twin.append("\n");
  }
  return copy;
}

const weight = (text: string) => text.replace(/\s+/g, "").length;

/** Readability keeps one article and drops what is around it, so it is not used for a feed, a thread or an app. */
function mainText(page: Document): string {
  const copy = visibleCopy(page);
  for (const menu of copy.querySelectorAll(NAVIGATION)) menu.remove();
  const body = copy.body.textContent;
  const marked = copy.querySelector("main, [role=main]")?.textContent ?? "";
  const whole = weight(marked) > weight(body) / 3 ? marked : body;
  if (copy.querySelectorAll("article, [role=article]").length > 1) return whole;
  try {
    const article = new Readability(copy, { serializer: () => "" }).parse()?.textContent ?? "";
    return weight(article) >= weight(whole) * LEAST_SHARE ? article : whole;
  } catch {
    return whole; // a page's security policy can forbid what Readability does
  }
}

function withFrames(page: Document | null, depth = 0): string {
  if (!page?.body || depth > DEEPEST_FRAME) return "";
  const frames = [...page.querySelectorAll<HTMLIFrameElement>("iframe, frame")].filter((frame) =>
    frame.checkVisibility(),
  );
  return [mainText(page), ...frames.map((frame) => withFrames(frame.contentDocument, depth + 1))].join("\n\n");
}

export function read(withSelection: boolean): Reading {
  const inFocus = focused(document);
  const selection = withSelection ? inFocus?.getSelection()?.toString().trim() : "";
  const text = (selection || withFrames(document))
    .replace(/[ \t]*\n( (?=\S))?/g, "\n")
    .replace(/\n{3,}/g, "\n\n")
    .trim();
  return {
    url: location.href,
    title: document.title.slice(0, 200),
    text: text.slice(0, LONGEST),
    length: text.length,
    isSelection: Boolean(selection),
    isInClosedFrame: withSelection && !inFocus,
  };
}
