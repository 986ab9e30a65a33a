// A block's direction. `dir="auto"` cannot find it: it skips children that have their own, such as a list's items, and
// goes by the first letter, though an Arabic sentence often starts with a Latin name.

import type { Token } from "markdown-it";
import { RIGHT_TO_LEFT, UNSPACED } from "./characters";

const RTL_LETTER = new RegExp(`[${RIGHT_TO_LEFT}]`, "u");
const WORD = new RegExp(
  String.raw`(?=\p{L})(?:[${UNSPACED}]|[${RIGHT_TO_LEFT}\p{M}]+|[^\P{L}${UNSPACED}${RIGHT_TO_LEFT}]+)`,
  "gu",
);
// A phrase that introduces a quotation, as in `The translation is: …`. Its two words in lower case tell it from a name.
const LEAD_IN = new RegExp(`^[^:${RIGHT_TO_LEFT}]*:`, "u");
const LOWER_CASE_WORD = /\s\p{Ll}/gu;

/** The text without its code, formulas and addresses, which say nothing of its language. */
function proseOf(tokens: Token[]): string {
  const parts = tokens.map((token, index) => {
    if (token.type === "inline") return proseOf(token.children ?? []);
    const isAddress = tokens[index - 1]?.type === "link_open" && tokens[index - 1]?.info === "auto";
    return token.type === "text" && !isAddress ? token.content : "";
  });
  return parts.join(" ");
}

/** The direction of most words, with a bias to the first word's. Undefined if there are no words. */
export function directionOf(tokens: Token[]): "ltr" | "rtl" | undefined {
  const prose = proseOf(tokens);
  if (!RTL_LETTER.test(prose)) return /\p{L}/u.test(prose) ? "ltr" : undefined;
  if ((LEAD_IN.exec(prose.trim())?.[0].match(LOWER_CASE_WORD)?.length ?? 0) >= 2) return "ltr";
  const areRtl = (prose.match(WORD) ?? []).map((word) => RTL_LETTER.test(word));
  if (!areRtl.length) return undefined;
  const share = areRtl.filter(Boolean).length / areRtl.length;
  return (areRtl[0] ? share >= 0.25 : share > 0.5) ? "rtl" : "ltr";
}
