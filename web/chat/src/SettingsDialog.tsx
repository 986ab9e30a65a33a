import { useState } from "preact/hooks";
import type { Chat, Options } from "warmchat-client";
import { Dialog } from "./Dialog";
import type { Preferences } from "./preferences";

const MOST = Number.MAX_SAFE_INTEGER;
const NUMBERS = [
  { name: "temperature", label: "Temperature", min: 0, max: 100, step: "any", unset: "0.7" },
  { name: "max_tokens", label: "Token limit", min: 1, max: MOST, step: 1, unset: "none" },
  { name: "seed", label: "Seed", min: -MOST, max: MOST, step: 1, unset: "random" },
  { name: "top_k", label: "Top-k", min: 0, max: MOST, step: 1, unset: "off" },
  { name: "top_p", label: "Top-p", min: 0.001, max: 1, step: "any", unset: "off" },
  { name: "min_p", label: "Min-p", min: 0, max: 1, step: "any", unset: "off" },
] as const;

interface Props {
  chat: Chat | undefined;
  preferences: Preferences;
  system: string;
  onSave(preferences: Preferences, system: string | undefined): void;
  onClose(): void;
}

export function SettingsDialog({ chat, preferences, system, onSave, onClose }: Props) {
  // Fixed while it is open: a streaming reply draws the page again, and must not touch what is being typed.
  const [initial] = useState({ ...preferences, own: system, known: chat && !chat.fixedSystem });
  const save = (fields: FormData) => {
    const given = NUMBERS.filter(({ name }) => fields.get(name) !== "");
    const options: Options = Object.fromEntries(given.map(({ name }) => [name, Number(fields.get(name))]));
    const prompt = fields.get("system")?.toString().replaceAll("\r\n", "\n");
    const theme = fields.get("theme") as Preferences["theme"];
    const unticked = prompt !== undefined && initial.own === initial.system ? "" : initial.system;
    const forNew = fields.has("default") ? (prompt ?? "") : unticked;
    onSave({ ...preferences, theme, options, system: forNew }, prompt);
  };
  return (
    <Dialog title="Settings" action="Save" onSubmit={save} onClose={onClose}>
      {!initial.known ? (
        <small>
          {chat?.fixedSystem
            ? "This server sets the system prompt itself."
            : "The system prompt can be set once the chat has connected."}
        </small>
      ) : (
        <>
          <label>
            System prompt
            <textarea
              name="system"
              rows={3}
              dir="auto"
              defaultValue={initial.own}
              placeholder="How the model should behave"
            />
          </label>
          <label class="check">
            <input
              name="default"
              type="checkbox"
              defaultChecked={initial.own !== "" && initial.own === initial.system}
            />
            Use it for new chats too
          </label>
        </>
      )}
      <fieldset>
        <legend>Sampling</legend>
        {NUMBERS.map(({ name, label, unset, ...range }) => (
          <label key={name}>
            {label}
            <input
              name={name}
              type="number"
              {...range}
              defaultValue={String(initial.options[name] ?? "")}
              placeholder={String(chat?.defaults[name] ?? unset)}
            />
          </label>
        ))}
        <small>An empty field keeps the server’s default.</small>
      </fieldset>
      <label>
        Theme
        <select name="theme" defaultValue={initial.theme}>
          <option value="system">Follow the system</option>
          <option value="light">Light</option>
          <option value="dark">Dark</option>
        </select>
      </label>
    </Dialog>
  );
}
