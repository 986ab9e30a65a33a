import { useState } from "preact/hooks";
import type { Chat, Options } from "warmchat-client";
import { NUMBERS, PENALTIES, SAMPLING, SEARCH, WITH_FIELDS } from "./optionList";

function parseObject(text: string): Options {
  const parsed = JSON.parse(text.trim() || "{}");
  if (parsed?.constructor !== Object) throw new Error("expected an object");
  return parsed;
}

function checkObject(area: HTMLTextAreaElement): void {
  try {
    parseObject(area.value);
    area.setCustomValidity("");
  } catch (error) {
    area.setCustomValidity(`This is not a JSON object: ${(error as Error).message}`);
  }
}

/** The options that were given in their own fields, and those that were given as JSON. */
export function optionsIn(fields: FormData): { inFields: Options; inJson: Options } {
  const text = (name: string) => fields.get(name)?.toString() ?? "";
  const numbers = NUMBERS.filter(({ name }) => text(name) !== "").map(({ name }) => [name, Number(text(name))]);
  const words = text("bad_words").match(/\S(.*\S)?/g);
  const inFields = {
    ...Object.fromEntries(numbers),
    ...(fields.has("no_reasoning") && { reasoning_tokens: 0 }),
    ...(words && { bad_words: words }),
    ...(text("soft_prompt") && { soft_prompt: JSON.parse(text("soft_prompt")) }),
  };
  return { inFields, inJson: parseObject(text("other")) };
}

/** The settings that become a turn's options. `optionsIn` reads them back. */
export function OptionFields({ chat, options }: { chat: Chat | undefined; options: Options }) {
  // The box stands for a reasoning limit of 0, so it takes the place of that field.
  const [skipsReasoning, setSkipsReasoning] = useState(options.reasoning_tokens === 0);
  const inFields = { ...options, reasoning_tokens: options.reasoning_tokens || undefined };
  const numbers = (group: readonly (typeof NUMBERS)[number][]) =>
    group.map(({ name, label, unset, ...range }) => (
      <label key={name}>
        {label}
        <input
          name={name}
          type="number"
          {...range}
          defaultValue={String(inFields[name] ?? "")}
          disabled={name === "reasoning_tokens" && skipsReasoning}
          placeholder={String(chat?.defaults[name] ?? unset)}
        />
      </label>
    ));
  const others = Object.entries(options).filter(([name]) => !WITH_FIELDS.includes(name));
  // The saved one is listed even if the server no longer has it, so that it can be seen and changed.
  const softPrompts = [...new Set([...(chat?.softPrompts ?? []), options.soft_prompt])].filter(Boolean);
  return (
    <>
      <label class="check">
        <input
          name="no_reasoning"
          type="checkbox"
          checked={skipsReasoning}
          onChange={() => setSkipsReasoning(!skipsReasoning)}
        />
        Answer at once, without reasoning first
      </label>
      <fieldset>
        <legend>Sampling</legend>
        {numbers(SAMPLING)}
        <small>An empty field keeps the server’s default.</small>
      </fieldset>
      {/* A browser cannot point at a wrong field that is folded away. */}
      <details onInvalidCapture={(event) => event.currentTarget.toggleAttribute("open", true)}>
        <summary>More options</summary>
        <fieldset>
          <legend>Penalties</legend>
          {numbers(PENALTIES)}
        </fieldset>
        <fieldset>
          <legend>Length and search</legend>
          {numbers(SEARCH)}
        </fieldset>
        <label>
          Banned words, one on each line
          <textarea name="bad_words" dir="auto" defaultValue={[options.bad_words ?? []].flat().join("\n")} />
        </label>
        {softPrompts.length > 0 && (
          <label>
            Soft prompt
            <select name="soft_prompt" defaultValue={JSON.stringify(options.soft_prompt) ?? ""}>
              <option value="">As the chat has it</option>
              <option value='""'>None</option>
              {softPrompts.map((name) => (
                <option key={name} value={JSON.stringify(name)}>
                  {name}
                </option>
              ))}
            </select>
          </label>
        )}
        <label>
          Any other options, as JSON
          <textarea
            name="other"
            class="json"
            spellcheck={false}
            defaultValue={others.length ? JSON.stringify(Object.fromEntries(others), null, 2) : ""}
            placeholder={'{"stop": ["\\n"], "word_bias": {"blue": 5}}'}
            onInput={(event) => checkObject(event.currentTarget)}
          />
          <small>
            A chat keeps its <code>tools</code> and <code>template_args</code> until they are set to <code>[]</code> and{" "}
            <code>{"{}"}</code>.
          </small>
        </label>
      </details>
    </>
  );
}
