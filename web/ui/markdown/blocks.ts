// A line that starts with `*`, `>`, `#` or `~~~` may be arithmetic, a comparison, a prompt or an ornament. Such a line
// starts no block here, and so keeps its first characters.

import type { MarkdownIt, StateBlock, StateCore } from "markdown-it";

const LONGEST_LOOK = 200; // characters of a line, which is read again for each block that it is nested in

const WORD = /\p{L}{3}|[^\P{L}\p{sc=Latin}\p{sc=Greek}]/u;
const ENDS_IN_OPERAND = /([\d)²³%]|(?<![\p{L}'’])[A-Za-z])$/u;
const ENDS_IN_ASSIGNMENT = /= ?[\w.()]+( [-+*/] [\w.()]+)*$/;
const CRON = /^\*( +[\d*][\d*/,-]*){4}|^\* \*( |$)/;
// `>= 5`, `>>> print(1)`, `>_<`, `>/dev/null`, `> 100 ms`
const NOT_A_QUOTE = /^>(?![\s\p{L}"“«[`]|[*_]+\p{L}|$)|^>\s*[-$€£]?\d(?!\d?[.)] )|^>.?<|^>\s+[=<]\s/u;

/** A line's text, without the markers of the blocks around it. */
function lineAt({ src, bMarks, tShift, eMarks }: StateBlock, line: number): string {
  const start = (bMarks[line] ?? 0) + (tShift[line] ?? 0);
  return src.slice(start, Math.min(eMarks[line] ?? 0, start + LONGEST_LOOK)).trimEnd();
}

const isArithmetic = (text: string) => ENDS_IN_OPERAND.test(text) && !WORD.test(text) && !text.startsWith("#");

/** Whether a line's first character is an operator whose left side is the line above, as `* 45` under `12`. */
function continuesArithmetic(state: StateBlock, line: number): boolean {
  const text = lineAt(state, line);
  const isNextItem = (state.sCount[line] ?? 0) < state.blkIndent;
  if (isNextItem || !/^[-+*>]\s/.test(text)) return false;
  const above = lineAt(state, line - 1) || lineAt(state, line - 2);
  if (above.startsWith("#")) return false;
  if (ENDS_IN_ASSIGNMENT.test(above) && /^. +[\w.()]+;?$/.test(text)) return true;
  if (!ENDS_IN_OPERAND.test(above) || WORD.test(text) || !/[\dA-Za-z]/.test(text)) return false;
  return isArithmetic(above) || lineAt(state, line + 1)[0] !== text[0]; // or it is a list of numbers under a title
}

/** For each of the parser's rules, whether a line that it would take is text. */
const IS_TEXT: Record<string, (text: string, state: StateBlock, line: number) => boolean> = {
  list: (text, state, line) =>
    (text === "*" && (state.sCount[line] ?? 0) >= state.blkIndent) ||
    CRON.test(text) ||
    continuesArithmetic(state, line),
  blockquote: (text, state, line) =>
    (text === ">" && !lineAt(state, line + 1).startsWith(">")) ||
    NOT_A_QUOTE.test(text) ||
    continuesArithmetic(state, line),
  heading: (text) => /^[#\s]+$|^# (of |[-+=<>] )/.test(text),
  // A row of stars from cron, a blank to fill in, and the line under a sum
  hr: (text, state, line) => /^([*_] ?){4}/.test(text) || isArithmetic(lineAt(state, line - 1)),
  // `~~~ Welcome ~~~`, also while its first word is being written
  fence: (text, state, line) =>
    text.startsWith("~") && (!/^~{3,4} ?[\w+#-]*$/.test(text) || (text.includes(" ") && line + 1 === state.lineMax)),
};

/** Gives a heading back its last `#`, as in `## Press #`, unless the heading is closed as it was opened. */
function keepClosingHashes({ src, tokens }: StateCore): void {
  const lines = src.split("\n");
  for (const [index, token] of tokens.entries()) {
    if (token.type !== "heading_open") continue;
    const last = lines[token.map?.[0] ?? 0]?.trimEnd().split(/[ \t]/).at(-1) ?? "";
    const inline = tokens[index + 1];
    if (inline && /^#+$/.test(last) && (last === "#" || last !== token.markup)) inline.content += ` ${last}`;
  }
}

export function keepLineStarts(parser: MarkdownIt): void {
  const { ruler } = parser.block;
  for (const { name, fn: rule, alt } of ruler.__rules__) {
    const isText = IS_TEXT[name];
    if (!isText) continue;
    // In silent mode a rule only says whether it would match.
    const guarded: typeof rule = (state, line, end, silent) =>
      rule(state, line, end, true) &&
      !isText(lineAt(state, line), state, line) &&
      (silent || rule(state, line, end, false));
    ruler.at(name, guarded, { alt });
  }
  parser.core.ruler.after("block", "keep_closing_hashes", keepClosingHashes);
}
