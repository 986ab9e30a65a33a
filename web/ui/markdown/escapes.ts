// Backslashes and backticks make other characters plain, and then vanish. Here those that are text stay.

import type { MarkdownIt, StateCore, StateInline } from "markdown-it";

const LONGEST_LOOK = 200; // characters

/** A backslash still makes the next character plain, but it stays, as in a path. Only a price's goes. */
function keepBackslashes(state: StateCore): void {
  for (const tokens of state.tokens.map((block) => block.children ?? [])) {
    for (const [index, token] of tokens.entries()) {
      if (token.info !== "escape") continue;
      const isInWord = /[a-z/\\:"'^]/.test(tokens[index - 1]?.content.slice(-1) ?? ""); // as in `s/\$1/x/`
      const isPrice = token.markup === "\\$" && /^\d/.test(tokens[index + 1]?.content ?? "") && !isInWord;
      if (!isPrice) token.content = token.markup;
    }
  }
}

const lineUpTo = ({ src, pos }: StateInline) =>
  src
    .slice(Math.max(0, pos - LONGEST_LOOK), pos)
    .split("\n")
    .at(-1) ?? "";

/** Whether a backslash ends a path or continues a command. After a clause's punctuation it only asks for the line break. */
function isLastBackslash(state: StateInline): boolean {
  if (!state.src.startsWith("\\\n", state.pos)) return false;
  const line = lineUpTo(state);
  return line.includes("\\") || !/\p{L}{2}([.,!?。，、！？]|:?\*\*:?)$/u.test(line);
}

/** Whether a backtick is an apostrophe, an opening quote that an apostrophe closes, or an emoticon's eyebrow. */
function isLoneBacktick(state: StateInline): boolean {
  if (state.src[state.pos] !== "`") return false;
  const before = state.src.slice(Math.max(0, state.pos - 8), state.pos);
  const after = state.src.slice(state.pos + 1, state.pos + LONGEST_LOOK);
  if (/[A-Za-z]$/.test(before) && /^(s|t|d|m|re|ll|ve)(?![\w`])(?!\S*`)/.test(after)) return true;
  return /^[\w./-]{3,}'([\s.,;:]|$)/.test(after) || /´[^\s`]*$/.test(before) || /^[^\s`]{1,6}´/.test(after);
}

function plainCharacter(state: StateInline, silent: boolean): boolean {
  if (!isLastBackslash(state) && !isLoneBacktick(state)) return false;
  if (!silent) state.pending += state.src[state.pos];
  state.pos += 1;
  return true;
}

export function keepEscapes(parser: MarkdownIt): void {
  parser.inline.ruler.before("escape", "plain_character", plainCharacter);
  parser.core.ruler.after("inline", "keep_backslashes", keepBackslashes);
}
