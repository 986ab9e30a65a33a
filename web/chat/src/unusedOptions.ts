// Finds options that the page would override or drop. The server never sees those, so it cannot refuse them.

import type { Chat, Options } from "warmchat-client";
import { hasChoice } from "../../ui/models";
import { type Refusal, refusalOf } from "./optionList";
import type { Preferences } from "./preferences";

const NOT_SHOWN = "the page has no view of these scores. Remove it, and read them with the Python or JavaScript client";

/** Why no chat on this page can use an option. */
function neverUsed(name: string, chat: Chat | undefined): string | undefined {
  switch (name) {
    case "model":
      return chat && !hasChoice(chat)
        ? "there is no other model to choose, so remove it"
        : "remove it here, and pick the model under the chat’s title";
    case "assistant":
      return chat && (chat.assistant || !chat.assistants.length)
        ? "there is no assistant to choose, so remove it"
        : "remove it here, and pick the assistant under the title of a new chat";
    case "logits":
    case "prompt_logits":
    case "prompt_logprobs":
      return NOT_SHOWN;
    default:
      return undefined;
  }
}

/** Why an option would have no effect just now. */
function notUsedNow(name: string, chat: Chat | undefined, { probabilities }: Preferences): string | undefined {
  if (chat?.clientOptions?.includes(name) === false) return "this assistant does not let you set it, so remove it";
  if (name === "logprobs" && !probabilities) return "first turn on token probabilities, with the % button";
  return undefined;
}

export function unusedOption(
  inFields: Options,
  inJson: Options,
  chat: Chat | undefined,
  saved: Preferences,
): Refusal | undefined {
  for (const [name, value] of Object.entries({ ...inFields, ...inJson })) {
    // A value that was saved earlier may be for another token or view. It must not block saving the other settings.
    const isNew = JSON.stringify(value) !== JSON.stringify(saved.options[name as keyof Options]);
    const cause =
      name in inFields && name in inJson
        ? `it is also set in the JSON, as ${name}. Remove one of the two`
        : (neverUsed(name, chat) ?? (isNew && notUsedNow(name, chat, saved)));
    if (cause) return refusalOf(name, cause);
  }
  return undefined;
}
