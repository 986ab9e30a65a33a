import { Download, Menu, Percent, Settings2 } from "lucide-preact";
import type { Chat, State } from "warmchat-client";
import { IconButton } from "../../ui/IconButton";
import { ModelPicker } from "../../ui/ModelPicker";
import { STATES } from "../../ui/words";
import { AssistantPicker } from "./AssistantPicker";
import type { Assistant } from "./useAssistant";
import type { Model } from "./useModel";

interface Props {
  title: string | undefined;
  chat: Chat | undefined;
  state: State;
  model: Model;
  assistant: Assistant;
  probabilities: boolean;
  onShowChats(): void;
  onProbabilities(isOn: boolean): void;
  onExport(): void;
  onSettings(): void;
}

export function Header({ title, chat, state, model, assistant, probabilities, ...on }: Props) {
  return (
    <header>
      <IconButton icon={Menu} label="Show chats" class="narrow" onClick={on.onShowChats} />
      <div>
        <h1 dir="auto">{title ?? "New chat"}</h1>
        <div class="subtitle">
          <p class={`state ${state}`} role="status">
            {STATES[state]}
          </p>
          <AssistantPicker assistant={assistant} />
          {chat && !assistant.name && <ModelPicker offer={chat} value={model.choice.name} onPick={model.pick} />}
        </div>
      </div>
      <IconButton
        icon={Percent}
        label="Token probabilities"
        pressed={probabilities}
        disabled={!assistant.allows("logprobs")}
        onClick={() => on.onProbabilities(!probabilities)}
      />
      <IconButton icon={Download} label="Export" disabled={!chat?.messages.size} onClick={on.onExport} />
      <IconButton icon={Settings2} label="Settings" onClick={on.onSettings} />
    </header>
  );
}
