// Injected into the page, where it finds the text to chat about.

import { type Division, divide, type Sections } from "./article";
import { focused, framesIn } from "./shown";

export type { Sections };

const LONGEST = 300_000;
const LONGEST_LEFT_OUT = 20_000;
const DEEPEST_FRAME = 3;
/** In pixels. A smaller frame is a counter or a button. */
const SMALLEST_FRAME = 50;

export interface Reading {
  url: string;
  title: string;
  sections: Sections;
  /** Of all the sections, each of which may hold only its start. */
  length: number;
  /** The text that was judged to be no part of the content, or its start. */
  leftOut: string;
  /** How many frames are from other sites, which an extension may not read. */
  closedFrames: number;
  isSelection: boolean;
  /** The user was last in such a frame, where there may be a selection. */
  isInClosedFrame: boolean;
}

/** A document, and then those of its frames. A frame from another site is null. */
function withFrames(page: Document | null, depth = 0): (Document | null)[] {
  if (!page) return [null];
  if (!page.body || depth > DEEPEST_FRAME) return [];
  const frames = framesIn(page.body).filter(
    (frame) => frame.checkVisibility() && (frame.contentDocument || frame.clientHeight >= SMALLEST_FRAME),
  );
  return [page, ...frames.flatMap((frame) => withFrames(frame.contentDocument, depth + 1))];
}

const tidy = (text: string) =>
  text
    .replace(/[ \t]*\n( (?=\S))?/g, "\n")
    .replace(/\n{3,}/g, "\n\n")
    .trim();

export function read(withSelection: boolean): Reading {
  const inFocus = focused(document);
  const selection = (withSelection && inFocus?.getSelection()?.toString().trim()) || "";
  const documents = selection ? [] : withFrames(document);
  const divisions = documents.filter((page) => page !== null).map(divide);
  const gathered = (name: keyof Division) => tidy(divisions.map((division) => division[name]).join("\n\n"));
  const [lead, replies, extras] = [tidy(selection) || gathered("lead"), gathered("replies"), gathered("extras")];
  return {
    url: location.href,
    title: document.title.slice(0, 200),
    sections: { lead: lead.slice(0, LONGEST), replies: replies.slice(0, LONGEST), extras: extras.slice(0, LONGEST) },
    length: lead.length + replies.length + extras.length,
    leftOut: gathered("leftOut").slice(0, LONGEST_LEFT_OUT),
    closedFrames: documents.length - divisions.length,
    isSelection: Boolean(selection),
    isInClosedFrame: withSelection && !inFocus,
  };
}
