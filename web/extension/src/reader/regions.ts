// Tells which region of a page each piece of its text is in. Whatever is in doubt is content.

import { PINNED } from "./shown";

/** `furniture` is the site's menus, footer and cookie notice. `promotion` is adverts and teasers for other pages. */
export type Region = "content" | "replies" | "sidebar" | "promotion" | "furniture";

export interface Piece {
  node: Text;
  text: string;
  region: Region;
  /** It is the label of a link or a control. A field's value is not, even inside its label. */
  isLabel: boolean;
  isTitle: boolean;
  isInArticle: boolean;
}

const MENU = "nav, [role=navigation], [role=menubar]";
const SECTION = "article, aside, main, section, li, blockquote, figure, [role=article], [role=main]";
const CORE = "h1, main, [role=main]";
const CONTROL = "a[href], button, label, input, [role=button]";
const FIELD = "input:not([type=submit], [type=button], [type=reset]), textarea, select";
const OVERLAY = `[${PINNED}], dialog, [role=dialog], [role=alertdialog]`;
const REPLY_NAMES = /\b(comments?|repl(y|ies)|answers?|reviews?|responses?|discussion)\b/;
const PROMOTION_NAMES = /\b(related|recommended|newsletter|ads?|advert(isement)?|sponsored|trending)\b/;
const CONSENT_NAMES = /\b(cookies?|consent|gdpr|onetrust)\b/;

/** The words of an element's id and classes, so that `commentList` and `comment_list` both have "comment". */
const namesOf = (element: Element) =>
  `${element.id} ${element.getAttribute("class") ?? ""}`.replace(/(?<=[a-z])(?=[A-Z])|_/g, " ").toLowerCase();

/** Posts have footers too, so a `footer` is the site's only at the top level, or if it is the one outside any section. */
function siteFooter(body: Element): Element | undefined {
  const outer = [...body.querySelectorAll("footer")].filter((footer) => !footer.closest(SECTION));
  return body.querySelector("[role=contentinfo], body > footer") ?? (outer.length === 1 ? outer[0] : undefined);
}

/** An `aside` here is a note or a quotation. */
const isAmidProse = (element: Element) => element.matches("article *, p + *");

export function piecesOf(body: Element): Piece[] {
  const footer = siteFooter(body);
  const half = body.textContent.length / 2;
  // Names such as `has-sidebar` are also given to the wrapper of a whole page.
  const isWrapper = (element: Element) => element.querySelector(CORE) !== null || element.textContent.length > half;

  const regionOf = (element: Element, outer: Region): Region => {
    if (outer === "furniture" || (element.matches(MENU) && !element.querySelector("main"))) return "furniture";
    const names = namesOf(element);
    if (outer === "replies" || (REPLY_NAMES.test(names) && !element.querySelector(CORE))) return "replies";
    const isNotice = CONSENT_NAMES.test(names) && element.matches(OVERLAY);
    if ((isNotice || element === footer) && !element.querySelector(CORE)) return "furniture";
    if (PROMOTION_NAMES.test(names) && !isWrapper(element)) return "promotion";
    const isAside = element.matches("aside, [role=complementary]") || /\bsidebar\b/.test(names);
    return isAside && outer === "content" && !isAmidProse(element) && !isWrapper(element) ? "sidebar" : outer;
  };

  const pieces: Piece[] = [];
  const visit = (parent: Element, place: Omit<Piece, "node" | "text">) => {
    for (const node of parent.childNodes) {
      if (node.nodeType === Node.TEXT_NODE) pieces.push({ node: node as Text, text: (node as Text).data, ...place });
      if (node.nodeType !== Node.ELEMENT_NODE) continue;
      const element = node as Element;
      visit(element, {
        region: regionOf(element, place.region),
        isLabel: !element.matches(FIELD) && (place.isLabel || element.matches(CONTROL)),
        isTitle: place.isTitle || element.localName === "h1",
        isInArticle: place.isInArticle || element.matches("article, [role=article]"),
      });
    }
  };
  visit(body, { region: "content", isLabel: false, isTitle: false, isInArticle: false });
  return pieces;
}
