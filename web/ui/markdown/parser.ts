// CommonMark, changed wherever it would swallow characters that a model meant as text.

import markdownIt, { type MarkdownIt, type StateCore } from "markdown-it";
import cjkFriendly from "markdown-it-cjk-friendly";
import { keepOperators } from "./emphasis";
import { findFormulas } from "./formulas";
import { keepPipes } from "./tables";

/** A backslash still makes the next character plain, but it stays, as in a path. Only a price's goes. */
function keepBackslashes(state: StateCore): void {
  for (const tokens of state.tokens.map((block) => block.children ?? [])) {
    for (const [index, token] of tokens.entries()) {
      const isPrice = token.markup === "\\$" && /^\d/.test(tokens[index + 1]?.content ?? "");
      if (token.info === "escape" && !isPrice) token.content = token.markup;
    }
  }
}

/** Turns blocks that would show nothing of their text into lines: uncited definitions, and a row of stars from cron. */
function keepLines(state: StateCore): void {
  const targets = state.tokens.flatMap((block) => block.children ?? []).map((token) => token.attrGet("href"));
  const cited = new Set(targets);
  const references = (state.env as { references?: Record<string, { href: string }> }).references ?? {};
  const lines = state.src.split("\n");
  for (const token of state.tokens) {
    const isUncited =
      token.type === "reference_definition" && !cited.delete(references[token.meta?.label as string]?.href ?? "");
    if (!isUncited && !(token.type === "hr" && token.markup.startsWith("****"))) continue;
    token.type = "line";
    token.content = lines.slice(...(token.map ?? [])).join("\n");
  }
}

export function createParser(): MarkdownIt {
  const parser = markdownIt({ html: false, linkify: true, breaks: true });
  parser.disable(["lheading", "entity", "strip_references"]); // the first would take a line with `=` as an underline
  parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
  parser.normalizeLinkText = (url) => url;
  parser.linkify.set({ fuzzyLink: false }); // or main.py would be a link to Paraguay
  parser.core.ruler.after("inline", "keep_backslashes", keepBackslashes);
  parser.core.ruler.after("inline", "keep_lines", keepLines);
  return parser.use(cjkFriendly).use(findFormulas).use(keepPipes).use(keepOperators);
}
