// Finds TeX between `$…$`, `$$…$$`, `\(…\)` and `\[…\]`. A formula's token has the TeX as its `info`, and its whole
// source as its `content`.

import type { MarkdownIt, StateBlock, StateInline } from "markdown-it";

const CLOSERS: Record<string, string> = { $$: "$$", "\\[": "\\]", "\\(": "\\)", $: "$" };
const DISPLAY_OPENER = /^(\$\$|\\\[)|(?<=\s)(\$\$|\\\[)$/;
const LONGEST_LINES = 200;

/** Tells `$x$` from prices and shell variables. */
function isBetweenDollars(before: string, tex: string, after: string): boolean {
  if (/[A-Za-z0-9]$/.test(before) || /^[A-Za-z0-9${]/.test(after) || /[`\n]/.test(tex)) return false;
  if (/^\s|\s$/.test(tex)) return /^ .* $/.test(tex) && /[\\^_=]|^ [A-Za-z] $/.test(tex) && !/^ \d/.test(after);
  return /[\\^_=]/.test(tex) || !/^\d.*[A-Za-z]{2}|[,;:/(-]$/.test(tex);
}

function isFormula(opener: string, before: string, tex: string, after: string): boolean {
  if (!tex.trim()) return false;
  if (opener === "$") return isBetweenDollars(before, tex, after);
  if (opener === "$$") return /[\\^_=]/.test(tex) || !/[A-Za-z]{4}|`|\$/.test(tex);
  return opener === "\\(" || /\n|[^\d\s,]/.test(tex) || !(before.trim() || after.trim()); // not a citation, `\[1\]`
}

function indexOfCloser(text: string, closer: string, from: number): number {
  let index = text.indexOf(closer, from);
  while (index >= 0 && /(?<!\\)\\$/.test(text.slice(Math.max(from, index - 2), index))) {
    index = text.indexOf(closer, index + 1);
  }
  return index;
}

function inlineFormula(state: StateInline, silent: boolean): boolean {
  const { src, pos, posMax } = state;
  const opener = Object.keys(CLOSERS).find((each) => src.startsWith(each, pos));
  if (!opener) return false;
  const closer = CLOSERS[opener] as string;
  const start = pos + opener.length;
  const close = indexOfCloser(src, closer, start);
  const isClosed = close >= 0 && close + closer.length <= posMax;
  const end = isClosed ? close + closer.length : posMax;
  const tex = isClosed ? src.slice(start, close) : "";
  const isDisplay = opener === "$$" || opener === "\\[";
  // A block that is still being written is shown as its source.
  const isUnfinished = !isClosed && isDisplay && /^[ \t]*\n/.test(src.slice(start, start + 8));
  if (!isUnfinished && !isFormula(opener, src.slice(Math.max(0, pos - 2), pos), tex, src.slice(end, end + 2)))
    return false;
  if (!silent) {
    const token = state.push(isDisplay ? "display_formula" : "formula", "", 0);
    token.info = tex;
    token.content = src.slice(pos, end);
  }
  state.pos = end;
  return true;
}

/** Keeps a formula of several lines in one paragraph, or they would be read as lists and headings. */
function blockFormula(state: StateBlock, startLine: number, endLine: number, silent: boolean): boolean {
  const lineAt = (line: number) => state.getLines(line, line + 1, 0, false).trim();
  const first = lineAt(startLine);
  const opener = DISPLAY_OPENER.exec(first)?.[0];
  const closer = opener && CLOSERS[opener];
  if (!opener || !closer) return false;
  const isOpen =
    opener === closer ? first.split(opener).length % 2 === 0 : first.lastIndexOf(closer) < first.lastIndexOf(opener);
  if (!isOpen) return false;

  const isAlone = first === opener;
  let last = startLine + 1;
  const limit = Math.min(endLine, startLine + LONGEST_LINES);
  const isEnd = (line: number) => lineAt(line).startsWith("```") || (state.isEmpty(line) && !isAlone);
  while (last < limit && !isEnd(last) && !lineAt(last).includes(closer)) last += 1;
  const isClosed = last < limit && !isEnd(last);
  if (!isClosed && !first.endsWith(opener)) return false;
  if (silent) return true;
  if (!isClosed) for (last = startLine; last + 1 < limit && !state.isEmpty(last + 1) && !isEnd(last + 1); ) last += 1;

  state.line = last + 1;
  state.push("paragraph_open", "p", 1).map = [startLine, state.line];
  const inline = state.push("inline", "", 0);
  inline.content = state.getLines(startLine, state.line, state.blkIndent, false).trim();
  inline.children = [];
  state.push("paragraph_close", "p", -1);
  return true;
}

export function findFormulas(parser: MarkdownIt): void {
  parser.block.ruler.before("paragraph", "formula", blockFormula, { alt: ["paragraph", "reference"] });
  parser.inline.ruler.before("escape", "formula", inlineFormula);
}
