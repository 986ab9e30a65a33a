import { common, createLowlight } from "lowlight";
import type { ComponentChild } from "preact";
import { CopyButton } from "../IconButton";

// Highlighting starts again with each delta, and some grammars are slow on long lines.
const LONGEST_HIGHLIGHTED = 20_000;

const lowlight = createLowlight(common);

type Node = ReturnType<typeof lowlight.highlight>["children"][number];

function draw(node: Node): ComponentChild {
  if (node.type !== "element") return node.type === "text" ? node.value : null;
  return <span class={[node.properties.className].flat().join(" ")}>{node.children.map(draw)}</span>;
}

export function CodeBlock({ code, info }: { code: string; info: string }) {
  const language = info.split(/\s/)[0] ?? "";
  const highlighted = code.length <= LONGEST_HIGHLIGHTED && lowlight.registered(language);
  return (
    <figure class="code" dir="ltr">
      <figcaption>
        <span>{info || "text"}</span>
        <CopyButton text={code} label="Copy code" />
      </figcaption>
      <pre>
        <code>{highlighted ? lowlight.highlight(language, code).children.map(draw) : code}</code>
      </pre>
    </figure>
  );
}
