import type { Assistant } from "./useAssistant";

/** Only the assistant's name, if it cannot be changed. */
export function AssistantPicker({ assistant: { name, choices, pick } }: { assistant: Assistant }) {
  if (!choices.length) return name ? <span class="model">{name}</span> : null;
  return (
    <select class="model" aria-label="Assistant" value={name} onChange={(event) => pick(event.currentTarget.value)}>
      <option value="">No assistant</option>
      {choices.map((choice) => (
        <option key={choice} value={choice}>
          {choice}
        </option>
      ))}
    </select>
  );
}
