// CommonMark reads `2*3*4` and `__init__` as emphasis. Here a pair of marks counts only where prose would have it.

import type { MarkdownIt, Token } from "markdown-it";

// These scripts put no space around an emphasised word.
const UNSPACED = String.raw`\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}\p{sc=Thai}\u3000-\u30ff\uff00-\uffef`;
const MAY_PRECEDE = new RegExp(
  String.raw`(^|[\s([{"'“‘«¿¡—–/:=≈~$€£\-\ufe0f\p{Extended_Pictographic}${UNSPACED}])$`,
  "u",
);
const MAY_FOLLOW = new RegExp(String.raw`^($|[\s)\]}"'’”».,;:!?%°…—–/\-\p{Extended_Pictographic}${UNSPACED}])`, "u");
const GLOB_OR_ARGUMENTS = /^[)\]},;]|[/([{]$/;
const LONGEST_LOOK = 50; // tokens, so that thousands of marks take no quadratic time

const isMark = (token: Token) => token.tag === "em" || token.tag === "strong";

/** What stands in for a token beside a mark. Code, links and line breaks are like spaces. */
function textOf(token: Token | undefined): string {
  return token && (isMark(token) || token.type.startsWith("text")) ? token.content : " ";
}

function isProse(tokens: Token[], open: number, close: number): boolean {
  const around = (start: number, end: number) => tokens.slice(Math.max(0, start), end).map(textOf).join("");
  const mark = tokens[open]?.markup;
  const inside = tokens
    .slice(open + 1, Math.min(close, open + LONGEST_LOOK))
    .map((token) => token.content)
    .join("");
  if (mark === "__" || GLOB_OR_ARGUMENTS.test(inside)) return false;
  if (mark !== "**" && (/^[./]/.test(inside) || !/\p{L}/u.test(inside))) return false;
  const isInitial = mark === "**" && /^\p{Lu}$/u.test(inside); // as in **S**pecific
  const before = around(open - LONGEST_LOOK, open).slice(-2);
  return MAY_PRECEDE.test(before) && (isInitial || MAY_FOLLOW.test(around(close + 1, close + LONGEST_LOOK)));
}

function undoFalseEmphasis(tokens: Token[]): void {
  const opened: number[] = [];
  const undone: Token[] = [];
  for (const [index, token] of tokens.entries()) {
    if (!isMark(token)) continue;
    if (token.nesting === 1) {
      opened.push(index);
      continue;
    }
    const open = opened.pop() as number;
    if (!isProse(tokens, open, index)) undone.push(tokens[open] as Token, token);
  }
  for (const token of undone) Object.assign(token, { type: "text", tag: "", nesting: 0, content: token.markup });
}

export function keepOperators(parser: MarkdownIt): void {
  parser.core.ruler.after("inline", "keep_operators", (state) => {
    for (const block of state.tokens) undoFalseEmphasis(block.children ?? []);
  });
}
