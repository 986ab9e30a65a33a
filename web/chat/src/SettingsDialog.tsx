import { useState } from "preact/hooks";
import type { Chat, Options } from "warmchat-client";
import { isTouch } from "../../ui/Composer";
import { Dialog } from "./Dialog";
import { OptionFields, optionsIn } from "./OptionFields";
import { explainOption } from "./optionList";
import type { Preferences } from "./preferences";
import { unusedOption } from "./unusedOptions";

interface Props {
  chat: Chat | undefined;
  preferences: Preferences;
  system: string;
  /** The server or the chat's assistant sets the system prompt. */
  fixedSystem: boolean;
  /** Rejects if the server would refuse a turn with these options. Missing while there is no server to ask. */
  check: ((options: Options) => Promise<unknown>) | undefined;
  onSave(changes: Partial<Preferences>, system: string | undefined): void;
  onClose(): void;
}

function pointAt(name: string): void {
  const field = document.querySelector<HTMLElement>(`dialog [name="${name}"]`);
  field?.closest("details")?.toggleAttribute("open", true);
  field?.focus();
}

export function SettingsDialog({ chat, preferences, system, fixedSystem, check, onSave, onClose }: Props) {
  // Fixed while it is open: a streaming reply draws the page again, and must not touch what is being typed.
  const [initial] = useState({ ...preferences, own: system, known: chat && !fixedSystem });

  const save = async (fields: FormData): Promise<string | undefined> => {
    const { inFields, inJson } = optionsIn(fields);
    const options = { ...inFields, ...inJson };
    const refusal =
      unusedOption(inFields, inJson, chat, preferences) ??
      (await check?.(options).then(() => undefined, explainOption));
    if (refusal) {
      pointAt(refusal.field);
      return refusal.text;
    }
    const prompt = fields.get("system")?.toString().replaceAll("\r\n", "\n");
    const theme = fields.get("theme") as Preferences["theme"];
    const changes: Partial<Preferences> = { theme, options };
    if (fields.has("clear")) changes.system = "";
    if (fields.has("default")) changes.system = prompt ?? "";
    onSave(changes, prompt);
    return undefined;
  };

  return (
    <Dialog title="Settings" action="Save" startsAtTitle={isTouch()} onSubmit={save} onClose={onClose}>
      {!initial.known ? (
        <small>
          {fixedSystem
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
            <input name="default" type="checkbox" />
            Use it for new chats too
          </label>
          {initial.system && (
            <label class="check">
              <input name="clear" type="checkbox" />
              <span class="two-lines" title={initial.system}>
                Stop starting new chats with “<bdi>{initial.system}</bdi>”
              </span>
            </label>
          )}
        </>
      )}
      {chat?.clientOptions && (
        <small>Of the options below, this assistant takes {chat.clientOptions.join(", ") || "none"}.</small>
      )}
      <OptionFields chat={chat} options={initial.options} />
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
