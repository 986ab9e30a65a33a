import { useRef, useState } from "preact/hooks";
import { type Chat, type Message, type Options, type Part, type SentMessage, textOf } from "warmchat-client";
import { unsent } from "../../ui/Composer";
import { tooLate } from "../../ui/words";
import type { Destination } from "./attach";
import { systemPromptOf, versionsOf } from "./branches";
import { attachmentsOf, typedText, userMessage } from "./content";
import type { Moves } from "./MessageView";
import { fitted } from "./shrink";
import type { PrivateStorage } from "./stored";
import type { Scored } from "./Tokens";
import { type Choices, turnSettings } from "./turnSettings";
import { keptBy } from "./useDrafts";
import { type Origin, type TurnInDoubt, useSending } from "./useSending";
import { useWayOn } from "./useWayOn";

/** Sent under a reply's parent, this makes a new version that goes on from the reply's end. */
const openingOf = (reply: Message): SentMessage => ({
  role: "assistant",
  content: textOf(reply),
  reasoning: reply.reasoning,
});

interface Given extends Choices {
  storage: PrivateStorage;
  session: string;
  onProblem(error: unknown): void;
}

/** Every way to move the conversation on from the branch on show. */
export function useMoves(given: Given) {
  const { storage, session, chat, branch, drafts, model, assistant, onProblem } = given;
  /** What is now a message is no longer a draft. But a draft that was taken back and changed is a new one. */
  const onFound = ({ origin, isTakenBack }: TurnInDoubt, added: Message[]) => {
    const message = added.find(({ role }) => role === "user");
    const text = message ? typedText(message) : "";
    if (isTakenBack) onProblem(tooLate(text));
    drafts.setSystem((current) =>
      current === systemPromptOf(chat?.history(added.at(-1)?.id) ?? []) ? undefined : current,
    );
    if (!origin || !message) return;
    if (origin.edit) {
      if (drafts.edits.get(origin.edit)?.text === text) drafts.setEdit(origin.edit, undefined);
    } else if (!isTakenBack || drafts.text === text) {
      drafts.changeText((current) => unsent(current, text));
      drafts.attached.removeSent(attachmentsOf(message));
    }
  };
  const sending = useSending({ storage, session, chat, onFound, onProblem });
  const [sends, setSends] = useState(0);
  const hasTyped = useRef(false);
  // The server stores no scores, so these are all there are.
  const [scored, setScored] = useState<ReadonlyMap<string, Scored>>(new Map());

  const { options, optionsWith, system, withSystem } = turnSettings(given);

  /** `held` has the options of the message that this turn is a new version of. */
  const send = async (
    parent: string | undefined,
    messages: SentMessage[],
    held?: Options,
    origin?: Origin,
  ): Promise<boolean> => {
    const reply = await sending.send(
      withSystem(parent, messages),
      { parent, options: { ...held, ...options } },
      origin,
    );
    if (!reply) return false;
    if (typeof options.logprobs === "number") {
      const opening = messages[0]?.role === "assistant" ? String(messages[0].content) : "";
      setScored((before) => new Map(before).set(reply.turn, { reply, opening }));
    }
    drafts.setSystem((current) => (current === drafts.system ? undefined : current));
    model.noteSent();
    branch.showHead();
    hasTyped.current = false;
    setSends((count) => count + 1);
    return true;
  };

  const destinationBeside = (kept: Part[]): Destination | undefined =>
    chat && {
      model: model.choice,
      limits: chat.limits,
      kept,
      // Without the history, which would give way to them.
      check: (attachments) =>
        chat.check(withSystem("root", [userMessage("?", attachments)]), {
          parent: "root",
          options: assistant.name ? assistant.options({}) : model.option,
        }),
    };

  const moves: Moves = {
    setEdit: drafts.setEdit,
    addedTo: drafts.addedTo,
    attachTo: (message, edit, files) => drafts.addedTo(message.id).add(files, destinationBeside(keptBy(edit, message))),
    sendEdit: async (message, edit) => {
      const added = drafts.addedTo(message.id).parts;
      const all = [...keptBy(edit, message), ...added];
      // The message's own images may have to shrink, to make room for the new files.
      const parts = chat && added.length ? await fitted(all, chat.limits.frame_bytes).catch(onProblem) : all;
      if (!parts) return;
      const version = { ...userMessage(edit.text, parts), ephemeral: message.ephemeral, metadata: message.metadata };
      if (await send(message.parent, [version], message.options, { edit: message.id }))
        drafts.setEdit(message.id, undefined);
    },
    regenerate: (message) => send(message.parent, [], message.options),
    replyTo: (message) => send(message.id, []),
    carryOn: (message) => send(message.parent, [openingOf(message)], message.options),
    answerNow: () => chat?.running()?.answerNow(),
    showVersion: (message, step) => {
      const versions = chat ? versionsOf(chat, message) : [];
      branch.show(versions.at((versions.indexOf(message.id) + step) % versions.length) ?? message.id);
    },
  };

  const checkCarryOn = (open: Chat, reply: Message) =>
    open.check(withSystem(reply.parent, [openingOf(reply)]), {
      parent: reply.parent,
      options: { ...reply.options, ...options },
    });
  const wayOn = useWayOn(chat, branch.path.at(-1), checkCarryOn, [system, options]);

  return {
    system,
    wayOn,
    /** Tokens spell out their reply, so they go when it is erased. */
    forgetScores: (turn: string) => setScored((before) => new Map([...before].filter(([other]) => other !== turn))),
    moves,
    sends,
    scored,
    waiting: sending.waiting,
    takeBack: sending.takeBack,
    sendDraft: async () => {
      const { text, attached } = drafts;
      const { parts } = attached;
      if (!(await send(branch.leaf(), [userMessage(text, parts)], undefined, {}))) return;
      drafts.changeText((current) => unsent(current, text));
      attached.remove(parts);
    },
    prepare: (text: string, attachments: Part[]) => {
      const hasInput = text !== "" || attachments.length > 0;
      if (!chat || !(hasInput || hasTyped.current)) return;
      hasTyped.current = hasInput;
      const parent = branch.leaf();
      chat.prepare(hasInput ? withSystem(parent, [userMessage(text, attachments)]) : [], { parent, options });
    },
    destination: destinationBeside([]),
    checkOptions: (open: Chat, chosen: Options) =>
      open.check("?", { parent: branch.leaf(), options: optionsWith(chosen) }),
    stop: () => {
      sending.takeBack();
      chat?.running()?.cancel();
    },
  };
}
