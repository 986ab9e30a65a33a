import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { hasChoice, type Offer } from "./models";
import { shortName } from "./words";

const ANOTHER = "";

function NameField({ patterns, onDone }: { patterns: string[]; onDone(name: string): void }) {
  const field = useRef<HTMLInputElement>(null);
  useLayoutEffect(() => field.current?.focus(), []);
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.key !== "Enter" && event.key !== "Escape") return;
    event.preventDefault();
    onDone(event.key === "Enter" ? (field.current?.value.trim() ?? "") : "");
  };
  return (
    <input
      ref={field}
      class="model"
      aria-label="Model name"
      placeholder={patterns.join(", ")}
      spellcheck={false}
      autocapitalize="off"
      onKeyDown={onKeyDown}
      onBlur={() => field.current?.value || onDone("")}
    />
  );
}

/** Only the model's name, if there is no other to pick. */
export function ModelPicker({ offer, value, onPick }: { offer: Offer; value: string; onPick(name: string): void }) {
  const [isTyping, setIsTyping] = useState(false);
  if (!hasChoice(offer) && value === offer.model) return <span class="model">{shortName(value)}</span>;
  if (isTyping) {
    const onDone = (name: string) => {
      setIsTyping(false);
      if (name) onPick(name);
    };
    return <NameField patterns={offer.modelPatterns} onDone={onDone} />;
  }

  const names = [...new Set([...offer.models.map(({ name }) => name), value])];
  const label = (name: string) => {
    const isAmbiguous = names.some((other) => other !== name && shortName(other) === shortName(name));
    const needsDownload = name !== value && !offer.models.find((choice) => choice.name === name)?.downloaded;
    return (isAmbiguous ? name : shortName(name)) + (needsDownload ? " (download)" : "");
  };
  const pick = (name: string) => (name === ANOTHER ? setIsTyping(true) : onPick(name));
  return (
    <select class="model" aria-label="Model" value={value} onChange={(event) => pick(event.currentTarget.value)}>
      {names.map((name) => (
        <option key={name} value={name}>
          {label(name)}
        </option>
      ))}
      {offer.modelPatterns.length > 0 && <option value={ANOTHER}>Another model…</option>}
    </select>
  );
}
