// Tells the model how a page differs from the copy that it has.

import { diffArrays } from "diff";
import { GAP, sentencesOf } from "./excerpt";

/** In sentences. It bounds the time that a comparison takes, and keeps `touched` within a message's metadata. */
const MOST_EDITS = 400;
/** A changed sentence comes with this many before it, so that a bare figure has its label. */
const CONTEXT = 2;
const NOW = "It now says:\n";

export interface Change {
  /** Empty if there is nothing to tell. */
  note: string;
  /** The indices of the copy's sentences that differ now, or did at an earlier question. */
  touched: number[];
  /** How many more sentences the page has than the copy. */
  growth: number;
}

/** The sentences at these indices, each with its context, in one passage for each run of them. */
function passages(sentences: string[], indices: Set<number>): string {
  const isQuoted = (at: number) =>
    Array.from({ length: CONTEXT + 1 }, (_, step) => at + step).some((each) => indices.has(each));
  const quoted = sentences.map((sentence, at) => {
    if (!isQuoted(at)) return "";
    return isQuoted(at + 1) ? sentence : `${sentence.trimEnd()}\n\n`;
  });
  return quoted.join("").trim();
}

/**
 * Compares two excerpts, `copy` and `now`, of a page whose text is now `whole`. Returns undefined if they differ too much.
 *
 * A replaced sentence is not quoted, as a small model would repeat it. One that was `touched` before and has changed back
 * is quoted, as the earlier answers still give its other value.
 */
export function changeSince(copy: string, now: string, whole: string, earlier?: Change): Change | undefined {
  const [old, current] = [sentencesOf(copy), sentencesOf(now)];
  const trimmed = (sentences: string[]) => sentences.map((sentence) => sentence.trim());
  const runs = diffArrays(trimmed(old), trimmed(current), { maxEditLength: MOST_EDITS });
  if (!runs) return undefined;
  const [touched, fresh, gone] = [new Set(earlier?.touched), new Set<number>(), [] as string[]];
  let [inOld, inCurrent] = [0, 0];
  for (const [index, { value, added, removed }] of runs.entries()) {
    const next = runs[index + 1];
    const isReplaced = next?.added && next.count >= value.length;
    const endsAtGap = old[inOld + value.length]?.trim() === GAP;
    for (const sentence of value) {
      const isCut = sentence === GAP || (removed && endsAtGap && whole.includes(sentence));
      if (removed && !isCut) touched.add(inOld);
      if (removed && !isCut && !isReplaced) gone.push(sentence);
      if (!removed && !isCut && (added || touched.has(inOld))) fresh.add(inCurrent);
      if (!added) inOld++;
      if (!removed) inCurrent++;
    }
  }
  if (touched.size > MOST_EDITS) return undefined;
  // Text that came after the copy and has gone again is known only from the earlier note.
  const growth = current.length - old.length;
  if (earlier && growth < earlier.growth) {
    const quoted = trimmed(sentencesOf(earlier.note.split(NOW)[1] ?? ""));
    gone.push(...quoted.filter((sentence) => !whole.includes(sentence) && !gone.includes(sentence)));
  }
  const parts = [
    gone.length > 0 && `It no longer says:\n${gone.join("\n")}`,
    fresh.size > 0 && NOW + passages(current, fresh),
  ].filter(Boolean);
  const note = parts.length ? `The page has changed, so earlier answers may be out of date. ${parts.join("\n\n")}` : "";
  return { note, touched: [...touched], growth };
}
