// CommonMark, changed wherever it would swallow characters that a model meant as text.

import markdownIt, { type MarkdownIt, type StateCore } from "markdown-it";
import cjkFriendly from "markdown-it-cjk-friendly";
import { keepLineStarts } from "./blocks";
import { keepOperators } from "./emphasis";
import { keepEscapes } from "./escapes";
import { findFormulas } from "./formulas";
import { keepPipes } from "./tables";

/** Turns the link definitions that nothing cites into lines, as they would show nothing. */
function keepDefinitions(state: StateCore): void {
  const targets = state.tokens.flatMap((block) => block.children ?? []).map((token) => token.attrGet("href"));
  const cited = new Set(targets);
  const references = (state.env as { references?: Record<string, { href: string }> }).references ?? {};
  const lines = state.src.split("\n");
  for (const token of state.tokens) {
    const isUncited =
      token.type === "reference_definition" && !cited.delete(references[token.meta?.label as string]?.href ?? "");
    if (!isUncited) continue;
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
  parser.core.ruler.after("inline", "keep_definitions", keepDefinitions);
  return parser
    .use(cjkFriendly)
    .use(findFormulas)
    .use(keepLineStarts)
    .use(keepPipes)
    .use(keepEscapes)
    .use(keepOperators);
}
