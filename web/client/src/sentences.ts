const LETTER = /\p{L}/u;
const ENDS_IN_FULL_STOP = /\.[^\p{L}\p{N}]*$/u;
// Unicode's rules end a sentence at any full stop before a capital letter.
const ENDS_IN_TITLE = /\b(?:Mr|Mrs|Ms|Dr|Prof)\. *$/;

let segmenter: Intl.Segmenter | undefined;

/** The first sentence of `text` with the space after it, or "" if more text could still change where it ends. */
export function firstSentence(text: string): string {
  segmenter ??= new Intl.Segmenter(undefined, { granularity: "sentence" });
  for (const { index, segment } of segmenter.segment(text)) {
    const sentence = text.slice(0, index + segment.length);
    // A blank line or a list's number is nothing to say by itself, so it joins the next sentence.
    if (!LETTER.test(sentence) || ENDS_IN_TITLE.test(segment)) continue;
    if (segment.endsWith("\n")) return sentence;
    const rest = text.slice(sentence.length);
    // A full stop ends no sentence if the next letter is in lower case, as in "approx. 5 metres".
    const isCertain = ENDS_IN_FULL_STOP.test(segment) ? LETTER.test(rest) : rest !== "";
    return isCertain ? sentence : "";
  }
  return "";
}
