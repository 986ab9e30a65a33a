// CommonMark reads `2*3*4` and `__init__` as emphasis. Here a pair of marks counts only where prose would have it.

import type { MarkdownIt, Token } from "markdown-it";
import { RIGHT_TO_LEFT, UNSPACED, unclosedBrackets } from "./characters";

// Arabic and Hebrew join their short words to the next one.
const MAY_PRECEDE = new RegExp(
  String.raw`(^|[\s\p{Ps}\p{Pi}\p{Pf}\p{Pd}"'¿¡…/:=≈~$€£→\u200e\u200f\u0640\ufe0f\p{Extended_Pictographic}${UNSPACED}${RIGHT_TO_LEFT}])$`,
  "u",
);
const MAY_FOLLOW = new RegExp(
  String.raw`^($|[\s\p{Pe}\p{Pi}\p{Pf}\p{Pd}\p{Terminal_Punctuation}"'%°…/→\u200e\u200f\p{Extended_Pictographic}${UNSPACED}])`,
  "u",
);
const UNSPACED_CHARACTER = new RegExp(`[${UNSPACED}]`, "u");
const OPERATOR_AT_EDGE = /^[-./\\_*^=+|?:´\p{M}]|([-\\_*^=+|<&$]|\s[:;]|[*\s]\.)$/u;
const STAND_INS: Record<string, string> = { code_inline: "code", formula: "x", softbreak: "\n", hardbreak: "\n" };
const NEAR = 12; // characters
const LONGEST_LOOK = 50; // tokens, so that thousands of marks take no quadratic time

const isMark = (token: Token) => ["em", "strong", "s"].includes(token.tag);

/** What stands in for a token beside a mark. Code, links and line breaks are like spaces. */
function textOf(token: Token | undefined): string {
  return token && (isMark(token) || token.type.startsWith("text")) ? token.content : " ";
}

/** A pair of marks, with the text around and between them. */
interface Pair {
  mark: string;
  before: string;
  inside: string;
  after: string;
}

/** Whether double marks stand in text that has no spaces even around Latin words, as in `**注意：**Python`, and are no powers. */
function isUnspaced({ mark, before, inside }: Pair): boolean {
  return (
    mark.length === 2 &&
    UNSPACED_CHARACTER.test(before.slice(-1) + inside.slice(0, 1) + inside.slice(-1)) &&
    !/^[\d.]+ ?[-+*/]/.test(inside)
  );
}

const isInitial = ({ mark, inside }: Pair) => mark === "**" && /^\p{Lu}$/u.test(inside); // as in **S**pecific

/** Tests that find a pair of any marks to be text. */
const IS_TEXT: ((pair: Pair) => boolean)[] = [
  (pair) => !MAY_PRECEDE.test(pair.before) && !(isUnspaced(pair) && /[A-Za-z\d]$/.test(pair.before)),
  (pair) => !MAY_FOLLOW.test(pair.after) && !(isUnspaced(pair) && /^[A-Za-z\d]/.test(pair.after)) && !isInitial(pair),
  ({ mark }) => mark === "__", // `__init__`
  ({ inside }) => /^[)\]},;]|^\/\*|\/$/.test(inside) || unclosedBrackets(inside) > 0, // `f(*, a*)`, `**/x/**`
  // A mark with no partner lies inside, so the two that did pair up are in doubt.
  ({ mark, inside }) => inside.replaceAll(" * ", "").includes(mark),
  // Tildes as an ornament, or drawing out a word
  ({ mark, before, inside }) => mark === "~~" && (before.endsWith("~") || inside.endsWith("~")),
  ({ mark, inside, after }) => mark === "~~" && /\s/.test(inside) && /^\p{L}/u.test(after),
  ({ mark, before, after }) => mark === "~~" && /\p{L}$/u.test(before) && /^([\s.,;!?]|$)/.test(after), // `好的~~谢谢~~`
  ({ mark, before, inside }) => mark !== "~~" && /\w\/$/.test(before) && inside.startsWith("/"), // `a/**/b`
  ({ inside, after }) => inside === "-" && after.startsWith("-"), // `***-**-1234`
];

/** More tests for single marks, which are text far more often than double ones. */
const IS_TEXT_IF_SINGLE: typeof IS_TEXT = [
  ({ inside }) => !/\p{L}/u.test(inside) || OPERATOR_AT_EDGE.test(inside) || unclosedBrackets(inside) < 0,
  ({ before }) => /[*_]\w+, $|\w[([]$|\*\p{L}+$/u.test(before), // `int *a, *b`, `f(_a, b_)`
  ({ mark, before }) => /[/=$~]$|[:;]-?$/.test(before) && (mark === "_" || !/\p{L}{2}:$/u.test(before)), // `/_next_/`, `:-*`
  ({ inside, after }) => !/\s/.test(inside) && /^(\/|\.[a-z])/.test(after), // `*test*.py`
  // `'_r_'` and `"*test*"`, but not a quoted title
  ({ mark, before, inside, after }) =>
    /["']$/.test(before) && (mark === "_" || /^["']/.test(after)) && !/\s|^\p{Lu}\p{Ll}/u.test(inside),
  // Products in a script without spaces, as `长*宽*高`
  ({ before, inside, after }) => /\p{L}$/u.test(before) && /^\p{L}/u.test(after) && inside.length === 1,
  ({ before, inside }) => /\p{L}$/u.test(before) && (/[=＝]|等于/.test(before) || /^\p{L}[\s;,.]/u.test(inside)),
  ({ inside, after }) => /^\p{L}/u.test(after) && /[=＝\n]|[\w;,.]\s[^\w\s]/.test(inside + after.slice(0, 4)),
];

/** Whether a mark of the given type is next to the one at `index`, on one side. An empty token lies between two marks. */
function touches(tokens: Token[], index: number, side: 1 | -1, type: string): boolean {
  return tokens[index + 2 * side]?.type === type && !textOf(tokens[index + side]);
}

function isProse(tokens: Token[], open: number, close: number): boolean {
  const around = (start: number, end: number) => tokens.slice(Math.max(0, start), end).map(textOf).join("");
  const mark = tokens[open]?.markup ?? "";
  const holdsBold = touches(tokens, open, 1, "strong_open") && touches(tokens, close, -1, "strong_close");
  if (mark === "**" && touches(tokens, open, 1, "strong_open")) return false; // a masked number, `****1234`
  const inside = tokens
    .slice(open + 1, Math.min(close, open + LONGEST_LOOK))
    .map((token) => STAND_INS[token.type] ?? token.content)
    .join("");
  const before = around(open - LONGEST_LOOK, open).slice(-NEAR);
  const after = around(close + 1, close + LONGEST_LOOK).slice(0, NEAR);
  const tests = mark.length === 1 && !holdsBold ? [...IS_TEXT, ...IS_TEXT_IF_SINGLE] : IS_TEXT;
  return !tests.some((isText) => isText({ mark, before, inside, after }));
}

/** Returns whether it turned any marks into text. */
function undoFalseEmphasis(tokens: Token[]): boolean {
  let hasUndone = false;
  const opened: number[] = [];
  for (const [index, token] of tokens.entries()) {
    if (!isMark(token)) continue;
    if (token.nesting === 1) {
      opened.push(index);
      continue;
    }
    const open = opened.pop() as number;
    if (isProse(tokens, open, index)) continue;
    for (const mark of [tokens[open] as Token, token]) {
      Object.assign(mark, { type: "text", tag: "", nesting: 0, content: mark.markup });
    }
    hasUndone = true;
  }
  return hasUndone;
}

export function keepOperators(parser: MarkdownIt): void {
  parser.core.ruler.after("inline", "keep_operators", (state) => {
    for (const { children } of state.tokens) {
      // An inner pair is judged first, so it is judged again if a mark around it has turned out to be text.
      if (children && undoFalseEmphasis(children)) undoFalseEmphasis(children);
    }
  });
}
