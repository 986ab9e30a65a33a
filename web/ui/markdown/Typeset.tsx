// KaTeX's own renderer sets some `style` attributes, which the content security policy forbids. Preact sets styles
// through the CSSOM, so KaTeX's markup is parsed and drawn by Preact.

import { parseDocument } from "htmlparser2";
import katex from "katex";
import "katex/dist/katex.css";
import { type ComponentChild, h } from "preact";
import { useMemo } from "preact/hooks";
import { type FormulaProps, Untypeset } from "./Untypeset";

const LONGEST_TEX = 10_000;
const LIMITS = { maxSize: 20, maxExpand: 300 };

type Node = ReturnType<typeof parseDocument>["children"][number];

function draw(node: Node): ComponentChild {
  if ("attribs" in node) return h(node.name, node.attribs, node.children.map(draw));
  return "data" in node ? node.data : null;
}

function typeset(tex: string, displayMode: boolean): ComponentChild[] | undefined {
  if (tex.length > LONGEST_TEX) return undefined;
  const withPercentages = tex.replace(/\\.|%/g, (found) => (found === "%" ? "\\%" : found)); // to TeX, a comment
  try {
    const markup = katex.renderToString(withPercentages, { displayMode, strict: "ignore", ...LIMITS });
    return parseDocument(markup, { xmlMode: true }).children.map(draw);
  } catch {
    return undefined;
  }
}

export default function Typeset(props: FormulaProps) {
  const drawn = useMemo(() => typeset(props.tex, props.isDisplay), [props.tex, props.isDisplay]);
  return drawn ? <span dir="ltr">{drawn}</span> : <Untypeset {...props} />;
}
