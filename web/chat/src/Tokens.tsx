import { memo } from "preact/compat";
import { useId, useState } from "preact/hooks";
import type { Alternative, Reply, TokenScore } from "warmchat-client";

export interface Scored {
  reply: Reply;
  /** The text that it continues, which was given and so has no scores. */
  opening: string;
}

// Each has its own underline as well as its colour.
const BANDS = [
  { name: "sure", least: 0.9, label: "90% or more" },
  { name: "likely", least: 0.5, label: "50–90%" },
  { name: "unsure", least: 0.1, label: "10–50%" },
  { name: "rare", least: 0, label: "under 10%" },
];

function percent({ logprob }: Alternative): string {
  const value = 100 * Math.exp(logprob);
  return value < 0.1 ? "<0.1%" : `${value.toFixed(1)}%`;
}

/** Spaces matter here, so they are shown. */
const visible = (text: string) => text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥") || "∅";

const Token = memo(({ id, token, selected }: { id: string; token: TokenScore; selected: boolean }) => (
  // biome-ignore lint/a11y/useFocusableInteractive: the list holds the focus, and names its active token
  <span
    id={id}
    role="option"
    class={BANDS.find(({ least }) => Math.exp(token.logprob) >= least)?.name}
    title={percent(token)}
    aria-label={`${token.text.trim() || visible(token.text)}, ${percent(token)}`}
    aria-selected={selected}
  >
    {token.text.replaceAll("\n", "↵\n") || "∅"}
  </span>
));

function Alternatives({ token }: { token: TokenScore }) {
  const rows = token.top.some(({ id }) => id === token.id) ? token.top : [...token.top, token];
  return (
    <table class="alternatives" aria-label="Alternatives" aria-live="polite">
      <tbody>
        {rows.map((row) => (
          <tr key={row.id}>
            <th scope="row">
              <code>{visible(row.text)}</code> {row.id === token.id && <small>chosen</small>}
            </th>
            <td class="share">
              <span style={{ width: `${100 * Math.exp(row.logprob)}%` }} />
            </td>
            <td>{percent(row)}</td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}

/** A reply as the model made it: each token marked by its probability, with the alternatives to the selected one. */
export function Tokens({ reply: { tokens, missedScores }, opening }: Scored) {
  const list = useId();
  const [selected, setSelected] = useState<number>();
  const token = tokens[selected ?? -1];
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.key === "Escape" && selected !== undefined) {
      event.preventDefault(); // or it would stop the reply too
      setSelected(undefined);
    }
    const [at, last] = [selected ?? -1, tokens.length - 1];
    const to = { ArrowRight: at + 1, ArrowDown: at + 1, ArrowLeft: at - 1, ArrowUp: at - 1, Home: 0, End: last }[
      event.key
    ];
    if (to === undefined) return;
    event.preventDefault();
    const index = Math.max(0, Math.min(last, to));
    setSelected(index);
    document.getElementById(`${list}-${index}`)?.scrollIntoView({ block: "nearest" });
  };
  const onClick = ({ target, currentTarget }: MouseEvent) => {
    const index = [...(currentTarget as Element).children].indexOf(target as Element);
    setSelected(index < 0 || index === selected ? undefined : index);
  };
  return (
    <div>
      {opening && (
        <div class="tokens" dir="auto">
          {opening}
        </div>
      )}
      <div
        class="tokens"
        role="listbox"
        tabIndex={0}
        dir="auto"
        aria-label="Tokens"
        aria-activedescendant={token && `${list}-${selected}`}
        onKeyDown={onKeyDown}
        onClick={onClick}
      >
        {tokens.map((each, index) => (
          <Token key={index} id={`${list}-${index}`} token={each} selected={index === selected} />
        ))}
      </div>
      {token && <Alternatives token={token} />}
      <p class="tokens legend">
        {BANDS.map(({ name, label }) => (
          <span key={name} class={name}>
            {label}
          </span>
        ))}
        Click a token or use the arrow keys for its alternatives.
      </p>
      {missedScores && <p class="remark">The connection dropped, so some tokens may be missing here.</p>}
    </div>
  );
}
