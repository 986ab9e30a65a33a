// Injected into the page, where it finds the text to chat about.

import { Readability } from "@mozilla/readability";

const LONGEST = 400_000;
const LEAST_SHARE = 0.5; // of the page's main text; an "article" with less has lost part of it
const DEEPEST_FRAME = 3;
const HTML = "http://www.w3.org/1999/xhtml";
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

const isElement = (node: Node): node is Element => node.nodeType === Node.ELEMENT_NODE;

/** An element's children as they are shown: those of its shadow root if it has one, and for a slot what fills it. */
function shownChildren(element: Element): Node[] {
  const assigned = element.localName === "slot" ? (element as HTMLSlotElement).assignedNodes?.() : undefined;
  if (assigned?.length) return assigned;
  const isCustom = element.localName.includes("-") && element.namespaceURI === HTML;
  const root = element.shadowRoot ?? (isCustom ? chrome.dom.openOrClosedShadowRoot(element as HTMLElement) : null);
  return [...(root ?? element).childNodes];
}

function framesIn(element: Element): HTMLIFrameElement[] {
  return isFrame(element) ? [element] : shownChildren(element).filter(isElement).flatMap(framesIn);
}

/** Gives `twin` a copy of what `element` shows, with line breaks in its text, as a copy has no layout to give them. */
function copyShown(element: Element, twin: Element): void {
  const keepsSpaces = /^(pre|break-spaces)/.test(getComputedStyle(element).whiteSpace);
  for (const node of shownChildren(element)) {
    const text = node.nodeType === Node.TEXT_NODE && node.textContent;
    if (text) twin.append(keepsSpaces ? text : text.replace(/\s+/g, " "));
    if (!isElement(node) || node.matches("noscript, script, style, iframe")) continue;
    const { display, visibility } = getComputedStyle(node);
    if (display === "none" || visibility === "hidden") continue;
    if (node.localName === "br") {
      twin.append("\n");
      continue;
    }
    const child = twin.appendChild(twin.ownerDocument.importNode(node));
    copyShown(node, child);
    if (display === "table-cell") child.append("\t");
    else if (!/^(inline|contents|ruby|math)/.test(display)) child.append("\n");
  }
}

function visibleCopy(page: Document): Document {
  const copy = page.cloneNode(true) as Document;
  copy.body.replaceChildren();
  copyShown(page.body, copy.body);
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
  const frames = framesIn(page.body).filter((frame) => frame.checkVisibility());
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
