// A table splits its rows at every pipe, and drops the cells beyond its columns. So pipes that are text are masked while
// the blocks are parsed.

import type { MarkdownIt, StateCore } from "markdown-it";

const MASK = "\0"; // which the parser has removed from the text
const PIPE = /(?<!\\)\|/g;
const DELIMITER_ROW = /^[\s>]*[|:-][\s|:-]*$/;
const CODE = /(?<!`)(`+)[^`]+\1/g;
// Tried in turn, until the row has no more cells than the table has columns.
const LIKELY_TEXT = [/\$[^$]+\$|\\\((?:(?!\\\().)+?\\\)/g, /\([^()]*\)|\[[^[\]]*\]|\{[^{}]*\}/g, / \|\| /g, /\S\|\S/g];

const masked = (row: string, pattern: RegExp) => row.replace(pattern, (found) => found.replace(PIPE, MASK));

/** The places of the pipes that stand between two cells. */
function separators(row: string): number[] {
  const [first, last] = [row.search(/[^\s>]/), row.trimEnd().length - 1];
  return [...row.matchAll(PIPE)].map(({ index }) => index).filter((index) => index !== first && index !== last);
}

function fitted(row: string, columns: number): string {
  let result = masked(row, CODE);
  for (const pattern of LIKELY_TEXT) if (separators(result).length >= columns) result = masked(result, pattern);
  const surplus = new Set(separators(result).slice(columns - 1));
  return result.replace(PIPE, (pipe, index) => (surplus.has(index) ? MASK : pipe));
}

function mask(state: StateCore): void {
  const lines = state.src.split("\n");
  let columns = Number.POSITIVE_INFINITY;
  for (const [index, line] of lines.entries()) {
    if (!line.trim()) {
      columns = Number.POSITIVE_INFINITY;
    } else if (/^[\s>]*:?-+:?\s*$/.test(line) && !Number.isFinite(columns) && index) {
      lines[index - 1] = masked(lines[index - 1] as string, PIPE); // dashes under `|x|` make no table
    } else if (DELIMITER_ROW.test(line) && line.includes("-") && lines[index - 1]?.includes("|")) {
      columns = Math.min(columns, separators(line).length + 1);
      lines[index - 1] = fitted(lines[index - 1] as string, columns);
      lines[index] = fitted(line, columns);
    } else if (Number.isFinite(columns)) {
      lines[index] = fitted(line, columns);
    }
  }
  state.src = lines.join("\n");
}

function unmask(state: StateCore): void {
  if (!state.src.includes(MASK)) return;
  state.src = state.src.replaceAll(MASK, "|");
  for (const token of state.tokens) {
    token.content = token.content.replaceAll(MASK, "|");
    token.info = token.info.replaceAll(MASK, "|");
  }
}

export function keepPipes(parser: MarkdownIt): void {
  parser.core.ruler.before("block", "mask_pipes", mask);
  parser.core.ruler.after("block", "unmask_pipes", unmask);
}
