// Finds TeX between `$…$`, `$$…$$`, `\(…\)` and `\[…\]`. A formula's token has the TeX as its `info`, and its whole
// source as its `content`.

import type { MarkdownIt, StateBlock, StateInline } from "markdown-it";
import { isFormula, mayBeTex } from "./tex";

const CLOSERS: Record<string, string> = { $$: "$$", "\\[": "\\]", "\\(": "\\)", $: "$" };
const OPENERS = Object.keys(CLOSERS);
const DISPLAY_OPENER = /^(\$\$|\\\[)|(?<=\s)(\$\$|\\\[)$/;
const LONGEST_LINES = 200;

/** Where a formula must end: at its closer, at another opener, or with the text. So no text is searched twice. */
function indexOfEnd(text: string, opener: string, closer: string, from: number): number {
  let index = from;
  while (index < text.length && !text.startsWith(closer, index) && !text.startsWith(opener, index)) {
    index += text[index] === "\\" ? 2 : 1;
  }
  return index;
}

function inlineFormula(state: StateInline, silent: boolean): boolean {
  const { src, pos, posMax } = state;
  const opener = OPENERS.find((each) => src.startsWith(each, pos));
  if (!opener) return false;
  const closer = CLOSERS[opener] as string;
  const start = pos + opener.length;
  const close = indexOfEnd(src, opener, closer, start);
  const isClosed = src.startsWith(closer, close) && close + closer.length <= posMax;
  const end = isClosed ? close + closer.length : posMax;
  const tex = src.slice(start, close);
  const isDisplay = opener === "$$" || opener === "\\[";
  const before = src.slice(Math.max(0, pos - 2), pos);
  const after = src.slice(end, end + 2);
  // A block that is still being written is shown as its source.
  const isUnfinished = isDisplay && /^[ \t]*\n/.test(tex) && mayBeTex(tex);
  if (!(isClosed ? isFormula({ opener, before, tex, after }) : isUnfinished)) return false;
  if (!silent) {
    const token = state.push(isDisplay ? "display_formula" : "formula", "", 0);
    token.info = isClosed ? tex : "";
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
  const isEnd = (line: number) =>
    lineAt(line).startsWith("```") ||
    (state.isEmpty(line) && !isAlone) ||
    (opener !== closer && lineAt(line) === opener);
  while (last < limit && !isEnd(last) && !lineAt(last).includes(closer)) last += 1;
  const isClosed = last < limit && !isEnd(last);
  if (!isClosed && !first.endsWith(opener)) return false;
  if (!isClosed) for (last = startLine; last + 1 < limit && !state.isEmpty(last + 1) && !isEnd(last + 1); ) last += 1;
  const rest =
    first.slice(first.lastIndexOf(opener) + opener.length) + state.getLines(startLine + 1, last + 1, 0, false);
  if (!mayBeTex(rest.split(closer, 1)[0] ?? "")) return false;
  if (silent) return true;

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
