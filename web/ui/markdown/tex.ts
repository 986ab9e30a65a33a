// Tells a formula from other text between the same delimiters: prices, shell variables, regular expressions and escaped
// brackets. A formula taken for text is still readable, and text taken for a formula loses characters, so doubt means text.

import { RIGHT_TO_LEFT, UNSPACED, unclosedBrackets } from "./characters";

const COMMAND = /(?<!\\)(\\\\)?\\[A-Za-z]{2}/;
// A Windows path's folders look like commands: `C:\temp\`, `..\build\`, and `\\host\c` before its `$`. `T:\Omega\to X` is a map.
const PATH = /(\b[A-Z]:|(?<!\.)\.\.)\\[\w ()]*(\\(?![a-z]*(to|arrow|times)\b)|$)|\\\\\w+\\[a-z]$/;
const SCRIPT = /[\^_]([{\d*+-]|[A-Za-z](?![A-Za-z]))/;
const OPERAND = /[\p{L}\p{N}]/u;
const RELATION = /[=<>≤≥≠≈]/;
// A word that is not a function's name or a subscript. Shorter ones, and capitals, may be products or points.
const WORD =
  /(?<![A-Za-z{])[A-Za-z][a-z]{3,}(?![a-z({])|\b(and|or|to|vs|is|for|the|per)\b|[^\P{L}\p{sc=Latin}\p{sc=Greek}\p{sc=Common}]/u;
const REGEX_OR_SHELL = /\.[*+?]|\\[dswbDSW+?.*/1-9]|\[\^|a-z|A-Z|0-9\]|["`@#]|&&|[A-Za-z\d]\\\|[A-Za-z\d]|->[a-z]{2}/;
// What lies between two unrelated signs: the end of a clause, numbers side by side, or a script with no base.
const SEVERAL_PHRASES = /(?<!\.)\.\s|\b(and|the)\b|[。，]|^[^([{]*;\s|\d\s+\d|(^|,\s)_\s|[,*\w]\s\^\w|\w['’][st]\b/;
const DANGLING_END = /(?<![\^_])[-+*/=<>,;:&~–—([{\\^_]$/;
const DANGLING_START = /^[*/,;:&?!)\]}]|^>>|^>\//;
const MAY_PRECEDE = new RegExp(
  String.raw`(^|[\s([,;:=~“‘«—–\-${UNSPACED}${RIGHT_TO_LEFT}]|(^|[\s*(])[*_]|[$)]/)$`,
  "u",
);
const MAY_NOT_FOLLOW = /^([\\+$|{(^]|\*(?!\*))/;

/** Whether text, which may be unfinished, has nothing that rules out a formula. */
export function mayBeTex(tex: string): boolean {
  if (COMMAND.test(tex)) return /[{^]/.test(tex) || !PATH.test(tex);
  if (REGEX_OR_SHELL.test(tex.replaceAll("\\\\", " ")) || tex.replaceAll("\\$", "").includes("$")) return false;
  return !WORD.test(tex) || ((RELATION.test(tex) || SCRIPT.test(tex)) && !/[A-Za-z]{3}:|\*\*/.test(tex));
}

/** Text between delimiters. `before` and `after` are the two characters outside each of them. */
interface Candidate {
  opener: string;
  before: string;
  tex: string;
  after: string;
}

/** Whether single dollars are placed as a formula's are, and not as those of prices and variables. */
function fitsDollars({ before, tex, after }: Candidate): boolean {
  if (/[A-Za-z0-9]$/.test(before) || /^[A-Za-z0-9{]/.test(after) || /[`\n]/.test(tex)) return false;
  const isBeforeNumber = /^ \d/.test(after);
  if (isBeforeNumber && /\s(R|US|HK|NT)$/.test(tex)) return false; // `$5 or R$ 25`
  const hasTexSigns = /[\\^_=]/.test(tex);
  if (!/^\s|\s$/.test(tex)) return hasTexSigns || !/^\d[\d.,]* ?[A-Za-z]{3}/.test(tex);
  if (isBeforeNumber || /\d $/.test(before)) return false; // `5 $ = 4 € and 6 $`
  return /^ [A-Za-z] $/.test(tex) || (hasTexSigns && /^ [^=].* $/.test(tex));
}

/** Whether a displayed formula has its lines to itself. */
function isSetApart({ before, tex, after }: Candidate): boolean {
  if (/^\s*$|\n$/.test(before) && /^ *(\n|$)/.test(after)) return true;
  return /^\s*\n/.test(tex) && /\n *$/.test(tex.slice(-80)) && /^([\s.,]|$)/.test(after);
}

/** Whether text is one expression, whose brackets pair up and whose operators have their operands. */
function isExpression(body: string): boolean {
  return !unclosedBrackets(body) && ![DANGLING_START, DANGLING_END, SEVERAL_PHRASES].some((each) => each.test(body));
}

/** Whether it stands in its sentence as a word does, and is no part of a longer one such as `s/\(abc\)/x/`. */
function standsAsWord({ opener, before, tex, after }: Candidate): boolean {
  if (opener === "\\(" && SCRIPT.test(tex) && /[A-Za-z0-9/]$/.test(before)) return true; // a unit, `m/\(s^2\)`
  const isLetter = /^[A-Za-z]$/.test(tex.trim());
  if (isLetter && /["']$/.test(before) && /^["']/.test(after)) return true;
  const endsEmphasis = /^\*(\s|$)/.test(after) && (isLetter || opener !== "\\(");
  return MAY_PRECEDE.test(before) && (endsEmphasis || !MAY_NOT_FOLLOW.test(after));
}

/** Whether display delimiters inside a line hold a formula, and not a price (`$$ = 10-20`) or a process id (`a.$$`). */
function fitsDisplayInLine({ opener, tex, after }: Candidate): boolean {
  const isPadded = tex !== tex.trim();
  const hasOperator = /[\w)] ?[=<>+*/^_] ?[-\w({]|[A-Za-z]\(/.test(tex);
  if (opener === "\\[") return isPadded || hasOperator;
  return (hasOperator || !isPadded) && !/^\s*=|[a-z]{2}\.$/.test(tex) && !after.startsWith("/");
}

export function isFormula(candidate: Candidate): boolean {
  const { opener, before, tex, after } = candidate;
  if (opener.startsWith("$") && (before.endsWith("$") || tex.startsWith("$") || after.startsWith("$"))) {
    return false; // `$$ - $$$`
  }
  if (opener === "$" && !fitsDollars(candidate)) return false;
  if (!mayBeTex(tex)) return false;
  if (COMMAND.test(tex)) return true;
  if (opener === "\\[" && /^[\w.,-]+$/.test(tex) && !SCRIPT.test(tex)) return false; // `\[1\]`, `\[ERROR\]`

  const body = tex.trim();
  const isDisplay = opener === "$$" || opener === "\\[";
  if (!OPERAND.test(body)) return !isDisplay && /^([+=<>]|\\[%{}])$/.test(body) && /(^|[\s(])$/.test(before); // `$=$`
  if (isDisplay && isSetApart(candidate)) return true;
  return isExpression(body) && standsAsWord(candidate) && (!isDisplay || fitsDisplayInLine(candidate));
}
