// What a document shows, as opposed to what its markup holds.

import { fieldText } from "./fields";

const HTML = "http://www.w3.org/1999/xhtml";
/** An attribute that marks, in a copy, an element that stays in view while the page scrolls. */
export const PINNED = "data-warmchat-pinned";

const isFrame = (element: Element | null): element is HTMLIFrameElement => /^i?frame$/.test(element?.localName ?? "");

/** The document that has the keyboard's focus, or null if it belongs to another site. */
export function focused(outer: Document): Document | null {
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

export function framesIn(element: Element): HTMLIFrameElement[] {
  return isFrame(element) ? [element] : shownChildren(element).filter(isElement).flatMap(framesIn);
}

/** Gives `twin` a copy of what `element` shows, with line breaks in its text, as a copy has no layout to give them. */
function copyShown(element: Element, twin: Element): void {
  const keepsSpaces = /^(pre|break-spaces)/.test(getComputedStyle(element).whiteSpace);
  let isMidLine = false;
  for (const node of shownChildren(element)) {
    const text = node.nodeType === Node.TEXT_NODE ? node.textContent : null;
    if (text) twin.append(keepsSpaces ? text : text.replace(/\s+/g, " "));
    if (text?.trim()) isMidLine = true;
    if (!isElement(node) || node.matches("noscript, script, style, iframe")) continue;
    const { display, visibility, position } = getComputedStyle(node);
    if (display === "none" || visibility === "hidden") continue;
    if (node.localName === "br") {
      twin.append("\n");
      isMidLine = false;
      continue;
    }
    const isBlock = !/^(inline|contents|ruby|math|table-cell)/.test(display);
    if (isBlock && isMidLine) twin.append("\n");
    isMidLine = !isBlock;
    const child = twin.appendChild(twin.ownerDocument.importNode(node));
    child.toggleAttribute(PINNED, position === "fixed" || position === "sticky");
    const field = fieldText(node);
    if (field === undefined) copyShown(node, child);
    else child.append(field);
    if (display === "table-cell") child.append("\t");
    if (isBlock) child.append("\n");
  }
}

export function visibleCopy(page: Document): Document {
  const copy = page.cloneNode(true) as Document;
  copy.body.replaceChildren();
  copyShown(page.body, copy.body);
  return copy;
}
