// Divides a document's text into what is read and what is left out.

import { Readability } from "@mozilla/readability";
import { type Piece, piecesOf } from "./regions";
import { visibleCopy } from "./shown";

const INDEX = "data-warmchat-piece";
/** In characters: about one heading, such as "More from this author", in a sidebar. */
const LITTLE = 40;
/** In characters. An "article" that starts later than this is a long post in the middle of a thread. */
const LATEST_START = 1000;

/** A page's text, in the order in which the model gets it. */
export interface Sections {
  lead: string;
  /** What follows the opening article or post, such as its comments. */
  replies: string;
  /** Sidebars and teasers. */
  extras: string;
}

export interface Division extends Sections {
  leftOut: string;
}

const joined = (pieces: Piece[]) => pieces.map(({ text }) => text).join("");
const weight = (pieces: Piece[]) => joined(pieces).replace(/\s+/g, "").length;
const isCentral = ({ region }: Piece) => region === "content" || region === "replies";

/**
 * The range of `pieces` from the article's title to its last words, or an empty range. Readability gives only the two
 * ends, because it also drops tables, captions and short lines from the middle. It ruins `copy`.
 */
function findArticle(copy: Document, pieces: Piece[]): [start: number, end: number] {
  for (const [index, { node, text }] of pieces.entries()) {
    if (!text.trim()) continue;
    const marker = copy.createElement("span");
    marker.setAttribute(INDEX, String(index));
    node.replaceWith(marker);
    marker.append(node);
  }
  let article: Element | null | undefined;
  try {
    article = new Readability(copy, { serializer: (node) => node as Element }).parse()?.content;
  } catch {
    // A page's security policy can forbid what Readability does. Then the whole page is read.
  }
  const kept = [...(article?.querySelectorAll(`[${INDEX}]`) ?? [])].map((marker) => Number(marker.getAttribute(INDEX)));
  const [first, last] = [kept[0], kept.findLast((index) => pieces[index]?.region === "content")];
  if (first === undefined || last === undefined) return [0, 0];
  const title = pieces.findIndex(({ isTitle }) => isTitle);
  const lastMarked = pieces.findLastIndex(({ region, isInArticle }) => region === "content" && isInArticle);
  return [title < 0 ? first : Math.min(title, first), Math.max(last, lastMarked) + 1];
}

/** Whether there is something to ask about here. A reply of one word is enough, and so is a price in a sidebar. */
function hasSubstance(pieces: Piece[]): boolean {
  const worded = pieces.filter(({ text }) => text.trim());
  if (worded.some(({ region, isLabel }) => region === "replies" || (region === "content" && !isLabel))) return true;
  const aside = worded.filter(({ region, isLabel }) => region === "sidebar" && !isLabel);
  return weight(aside) > LITTLE || /\p{Nd}/u.test(joined(aside));
}

export function divide(page: Document): Division {
  const copy = visibleCopy(page);
  const all = piecesOf(copy.body);
  const pieces = all.filter(({ region }) => region !== "furniture");
  for (const { node, region } of all) if (region === "furniture") node.remove();
  const [start, end] = findArticle(copy, pieces);
  const [before, article, after] = [pieces.slice(0, start), pieces.slice(start, end), pieces.slice(end)];
  const around = [...before, ...after];
  // The weights tell an article from the one paragraph on a page of links.
  const isAlone = !hasSubstance(around) && weight(article) > weight(around.filter(isCentral));
  const read = new Set(isAlone ? article : pieces);
  const opens = end > 0 && weight(before.filter(isCentral)) < LATEST_START;
  const replies = new Set(opens ? after : []);
  const central = [...read].filter(isCentral);
  return {
    lead: joined(central.filter((piece) => !replies.has(piece))),
    replies: joined(central.filter((piece) => replies.has(piece))),
    extras: joined([...read].filter((piece) => !isCentral(piece))),
    leftOut: joined(all.filter((piece) => !read.has(piece))),
  };
}
