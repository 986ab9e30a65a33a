import type { Chat, ModelChoice } from "warmchat-client";
import { loadAhead, modelOption } from "../../ui/models";
import type { Preferences, SavePreferences } from "./preferences";
import { type PrivateStorage, useKept } from "./stored";

interface Given {
  storage: PrivateStorage;
  session: string;
  chat: Chat | undefined;
  leaf: string | undefined;
  preferences: Preferences;
  onPreferences: SavePreferences;
  onProblem(error: unknown): void;
}

export type Model = ReturnType<typeof useModel>;

/** The model for the next turn: the one just picked, or the branch's own, or in a new chat the last one picked. */
export function useModel({ storage, session, chat, leaf, preferences, onPreferences, onProblem }: Given) {
  const [picked, setPicked] = useKept<string>(storage, `model.${session}`);
  const listed = (wanted: string) => chat?.models.find((choice) => choice.name === wanted);
  const held = chat?.messages.size ? chat.modelAt(leaf) : listed(preferences.model)?.name;
  const name = picked ?? held ?? chat?.model ?? "";
  const choice: ModelChoice = listed(name) ?? { name, context: null, images: false, loaded: false, downloaded: false };

  const pick = async (wanted: string) => {
    if (!chat) return;
    setPicked(wanted);
    onProblem(undefined);
    try {
      if (await loadAhead(chat, wanted)) onPreferences({ model: wanted });
    } catch (error) {
      setPicked((current) => (current === wanted ? undefined : current));
      onProblem(error);
    }
  };

  return {
    choice,
    option: chat ? modelOption(chat, name, leaf) : {},
    pick,
    /** A turn has stored it on the branch. */
    noteSent: () => setPicked((current) => (current === picked ? undefined : current)),
  };
}
