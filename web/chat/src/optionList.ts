// The options that have a field in the settings, and the names that they go by there.

import { ChatError } from "warmchat-client";

const MOST = Number.MAX_SAFE_INTEGER;
export const SAMPLING = [
  { name: "temperature", label: "Temperature", min: 0, max: 100, step: "any", unset: "0.7" },
  { name: "max_tokens", label: "Token limit", min: 1, max: MOST, step: 1, unset: "none" },
  { name: "seed", label: "Seed", min: -MOST, max: MOST, step: 1, unset: "random" },
  { name: "top_k", label: "Top-k", min: 0, max: MOST, step: 1, unset: "off" },
  { name: "top_p", label: "Top-p", min: 0.001, max: 1, step: "any", unset: "off" },
  { name: "min_p", label: "Min-p", min: 0, max: 1, step: "any", unset: "off" },
] as const;
export const PENALTIES = [
  { name: "repetition_penalty", label: "Repetition", min: 0.01, max: 100, step: "any", unset: "1" },
  { name: "presence_penalty", label: "Presence", min: -2, max: 2, step: "any", unset: "0" },
  { name: "frequency_penalty", label: "Frequency", min: -2, max: 2, step: "any", unset: "0" },
] as const;
export const SEARCH = [
  { name: "min_tokens", label: "Min tokens", min: 0, max: MOST, step: 1, unset: "0" },
  { name: "reasoning_tokens", label: "Reasoning limit", min: 0, max: MOST, step: 1, unset: "auto" },
  { name: "beams", label: "Beams", min: 1, max: 16, step: 1, unset: "1" },
  { name: "length_penalty", label: "Length penalty", min: -10, max: 10, step: "any", unset: "1" },
] as const;
export const NUMBERS = [...SAMPLING, ...PENALTIES, ...SEARCH];
export const WITH_FIELDS: string[] = [...NUMBERS.map(({ name }) => name), "bad_words", "soft_prompt"];

const LABELS = new Map([
  ...NUMBERS.map(({ name, label }): [string, string] => [name, label]),
  ["bad_words", "Banned words"],
  ["soft_prompt", "Soft prompt"],
]);

/** Why an option is refused, in the words of the settings, and the name of the field that has it. */
export interface Refusal {
  text: string;
  field: string;
}

export function refusalOf(name: string, cause: string): Refusal {
  return { text: `“${LABELS.get(name) ?? name}” cannot be used: ${cause}.`, field: LABELS.has(name) ? name : "other" };
}

/** The refusal, if the server has refused an option. */
export function explainOption(error: unknown): Refusal | undefined {
  const [scope, name] = error instanceof ChatError ? (error.field?.split(".") ?? []) : [];
  if (scope !== "options" || !name || name === "model") return undefined;
  const cause = (error as ChatError).message.replace(/^options\.\S+: /, "");
  const reworded = cause.replace(/[a-z]+_[a-z_]+|(?<=with |needs )beams/g, (word) =>
    LABELS.has(word) ? `“${LABELS.get(word)}”` : word,
  );
  return refusalOf(name, reworded);
}
