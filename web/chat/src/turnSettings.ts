import type { Chat, Options, SentMessage } from "warmchat-client";
import { systemPromptOf } from "./branches";
import type { Preferences } from "./preferences";
import type { Assistant } from "./useAssistant";
import type { Branch } from "./useBranch";
import type { Drafts } from "./useDrafts";
import type { Model } from "./useModel";

const ALTERNATIVES = 5;

/** Everything that the user has chosen for the next turn. */
export interface Choices {
  chat: Chat | undefined;
  branch: Branch;
  drafts: Drafts;
  model: Model;
  assistant: Assistant;
  preferences: Preferences;
}

/** The options and the system prompt that go with the next turn. */
export function turnSettings({ chat, branch, drafts, model, assistant, preferences }: Choices) {
  const optionsWith = (chosen: Options): Options => {
    const wanted = { ...(preferences.probabilities && { logprobs: ALTERNATIVES }), ...chosen };
    if (assistant.name) return assistant.options(wanted);
    return { overflow: chat?.defaults.overflow ?? "compact", ...wanted, ...model.option };
  };
  const options = optionsWith(preferences.options);
  const system = drafts.system ?? (branch.path.length ? systemPromptOf(branch.path) : preferences.system);
  /** Puts the system prompt first, unless the branch already has it at `parent`. */
  const withSystem = (parent: string | undefined, messages: SentMessage[]): SentMessage[] =>
    !chat || chat.fixedSystem || assistant.name || system === systemPromptOf(chat.history(parent))
      ? messages
      : [{ role: "system", content: system }, ...messages];

  return { options, optionsWith, system, withSystem };
}
