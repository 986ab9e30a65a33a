// Tokens become elements directly. No HTML string is ever made, so none can be injected.
import type { Token } from "markdown-it";
import { type ComponentChild, h } from "preact";
import { memo } from "preact/compat";
import { CodeBlock } from "./CodeBlock";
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

function container(open: Token, children: ComponentChild[]): ComponentChild {
  if (open.hidden) return children;
  if (open.tag === "a") return link(open, children);
  if (open.tag === "table") return h("div", { class: "table" }, h("table", null, children));
  if (open.tag === "ul") return h("ul", { class: MARKERS[open.markup] }, children);
  if (open.tag === "li") return h("li", open.info ? { value: Number(open.info) } : null, children); // never renumbered
  const alignment = String(open.attrGet("style") ?? "").replace("text-align:", "");
  const attributes = { class: alignment || undefined, start: open.attrGet("start") ?? undefined };
  return h(open.tag, attributes, children);
}

function leaf(token: Token): ComponentChild {
  switch (token.type) {
    case "inline":
      return draw(token.children ?? []);
    case "fence":
    case "code_block":
      return <CodeBlock code={token.content.replace(/\n$/, "")} info={token.info.trim()} />;
    case "formula":
    case "display_formula":
      return <Formula tex={token.info} source={token.content} isDisplay={token.type === "display_formula"} />;
    case "line":
      return <p class="untypeset">{token.content}</p>;
    case "code_inline":
      return <code>{token.content}</code>;
    case "image": // loading it would tell its host what the model chose to put in the address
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
  const ancestors: { open: Token; siblings: ComponentChild[] }[] = [];
  let children: ComponentChild[] = [];
  for (const token of tokens) {
    const closed = token.nesting === -1 ? ancestors.pop() : undefined;
    if (closed) {
      closed.siblings.push(...(ancestors.length < DEEPEST ? [container(closed.open, children)] : children));
      children = closed.siblings;
    } else if (token.nesting === 1) {
      ancestors.push({ open: token, siblings: children });
      children = [];
    } else {
      children.push(leaf(token));
    }
  }
  return children;
}

/** A top-level block. While a reply streams, only those whose `source` has changed are drawn again. */
const Block = memo(
  ({ tokens }: { tokens: Token[]; source: string }) => <>{draw(tokens)}</>,
  (before, after) => before.source === after.source,
);

export function Markdown({ text }: { text: string }) {
  const environment: { references?: Record<string, { href: string; title: string }> } = {};
  const blocks: Token[][] = [];
  const tokens = parser.parse(text, environment);
  if (tokens.some((token) => token.level >= PARSER_DEPTH - 1)) return <div class="markdown plain">{text}</div>;
  for (const token of tokens) {
    if (token.level === 0 && token.nesting !== -1) blocks.push([]);
    blocks.at(-1)?.push(token);
  }
  const lines = text.split(/\r\n?|\n/);
  const references = JSON.stringify(environment.references); // one defined further down changes the blocks above
  return (
    <div class="markdown" dir="auto">
      {blocks.map((tokens, index) => (
        <Block
          key={index}
          tokens={tokens}
          source={references + tokens[0]?.type + lines.slice(...(tokens[0]?.map ?? [])).join("\n")}
        />
      ))}
    </div>
  );
}
