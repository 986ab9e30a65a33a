// Tokens become elements directly. No HTML string is ever made, so none can be injected.
import type { Token } from "markdown-it";
import { type ComponentChild, h } from "preact";
import { memo } from "preact/compat";
import { useMemo } from "preact/hooks";
import { CodeBlock } from "./CodeBlock";
import { directionOf } from "./direction";
import { Formula } from "./Formula";
import { createParser } from "./parser";

const DEEPEST = 40; // beyond it, elements are left out: thousands of asterisks would overflow the stack
const PARSER_DEPTH = 100; // markdown-it drops whatever follows a block this deep

const MARKERS: Record<string, string> = { "-": "minus", "+": "plus" }; // they stay, as the line may be arithmetic

const parser = createParser();

function link(token: Token, children: ComponentChild): ComponentChild {
  const href = String(token.attrGet("href") ?? token.attrGet("src") ?? "");
  if (!href) return ["[", children, "]()"]; // as in `handlers[name]()`
  return (
    <a href={href} title={`${token.attrGet("title") ?? ""} ${href}`.trim()} target="_blank" rel="noopener noreferrer">
      {children}
    </a>
  );
}

/** An item is never renumbered, and `2)` and `007.` stay as they are. */
function numbering({ info: digits, markup }: Token) {
  if (!digits) return {};
  const isUsual = markup === "." && digits === String(Number(digits));
  return { value: Number(digits), style: isUsual ? undefined : { listStyleType: `"${digits}${markup} "` } };
}

/** The element that `open` starts. `inner` has the tokens that `children` were drawn from. */
function container(open: Token, inner: Token[], children: ComponentChild[]): ComponentChild {
  if (open.hidden) return children;
  const isAddressee = open.markup === "autolink" && !inner[0]?.content.includes(":"); // as in `Ann <ann@example.com>`
  if (open.tag === "a") return isAddressee ? ["<", link(open, children), ">"] : link(open, children);
  if (!open.block || ["thead", "tbody", "tr"].includes(open.tag)) return h(open.tag, null, children);
  // An item goes by its first paragraph, beside which its marker stands.
  const dir = (open.tag === "li" && directionOf(inner.slice(0, 2))) || directionOf(inner);
  if (open.tag === "table") return h("div", { class: "table", dir }, h("table", null, children));
  if (open.tag === "ul") return h("ul", { class: MARKERS[open.markup], dir }, children);
  if (open.tag === "li") return h("li", { ...numbering(open), dir }, children);
  const alignment = String(open.attrGet("style") ?? "").replace("text-align:", "");
  const attributes = { class: alignment || undefined, start: open.attrGet("start") ?? undefined, dir };
  return h(open.tag, attributes, children);
}

/** A paragraph's text. If its lines differ in direction, as a sentence and its translation may, each gets its own. */
function inline(tokens: Token[]): ComponentChild {
  const lines: Token[][] = [[]];
  let depth = 0;
  for (const token of tokens) {
    depth += token.nesting;
    if (token.tag === "br" && !depth) lines.push([]);
    else lines.at(-1)?.push(token);
  }
  const directions = lines.length > 1 ? lines.map(directionOf) : [];
  if (!directions.includes("ltr") || !directions.includes("rtl")) return draw(tokens);
  return lines.map((line, index) => h("span", { class: "line", dir: directions[index] }, draw(line)));
}

function leaf(token: Token): ComponentChild {
  switch (token.type) {
    case "inline":
      return inline(token.children ?? []);
    case "fence":
    case "code_block":
      return <CodeBlock code={token.content.replace(/\n$/, "")} info={token.info.trim()} />;
    case "formula":
    case "display_formula":
      return <Formula tex={token.info} source={token.content} isDisplay={token.type === "display_formula"} />;
    case "line":
      return <p class="untypeset">{token.content}</p>;
    case "code_inline":
      return <code dir="ltr">{token.content}</code>;
    case "image": // loading it would tell its host what the model chose to put in the address
      if (!token.attrGet("src")) return `![${token.content}]()`;
      return link(token, `[image: ${token.content || token.attrGet("src")}]`);
    case "softbreak":
    case "hardbreak":
      return <br />;
    case "hr":
      return <hr />;
    default:
      return token.content;
  }
}

function draw(tokens: Token[]): ComponentChild[] {
  const ancestors: { open: Token; start: number; siblings: ComponentChild[] }[] = [];
  let children: ComponentChild[] = [];
  for (const [index, token] of tokens.entries()) {
    const closed = token.nesting === -1 ? ancestors.pop() : undefined;
    if (closed) {
      const { open, start, siblings } = closed;
      if (ancestors.length < DEEPEST) siblings.push(container(open, tokens.slice(start, index), children));
      children = siblings;
    } else if (token.nesting === 1) {
      ancestors.push({ open: token, start: index + 1, siblings: children });
      if (ancestors.length <= DEEPEST) children = [];
    } else {
      children.push(leaf(token));
    }
  }
  return children;
}

/** A top-level block. While a reply streams, only those whose `source` has changed are drawn again. */
const Block = memo(
  ({ tokens }: { tokens: Token[]; source: string; references: object }) => <>{draw(tokens)}</>,
  (before, after) => before.source === after.source && before.references === after.references,
);

export function Markdown({ text }: { text: string }) {
  const environment: { references?: Record<string, { href: string; title: string }> } = {};
  const blocks: Token[][] = [];
  const tokens = parser.parse(text, environment);
  // A link defined further down changes the blocks above. This object stays the same until a definition changes.
  const references = useMemo(() => ({}), [JSON.stringify(environment.references)]);
  if (tokens.some((token) => token.level >= PARSER_DEPTH - 1))
    return (
      <div class="markdown plain" dir="auto">
        {text}
      </div>
    );
  for (const token of tokens) {
    if (token.level === 0 && token.nesting !== -1) blocks.push([]);
    blocks.at(-1)?.push(token);
  }
  const lines = text.split(/\r\n?|\n/);
  return (
    <div class="markdown">
      {blocks.map((tokens, index) => (
        <Block
          key={index}
          tokens={tokens}
          references={references}
          source={tokens[0]?.type + lines.slice(...(tokens[0]?.map ?? [])).join("\n")}
        />
      ))}
    </div>
  );
}
