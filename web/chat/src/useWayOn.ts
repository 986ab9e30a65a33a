import { useEffect, useState } from "preact/hooks";
import { type Chat, ChatError, type Checked, type Message, textOf } from "warmchat-client";
import type { WayOn } from "../../ui/Answer";

const FEWEST_TOKENS = 16; // that are worth a Continue

/** Whether a reply has something to go on from. One that ended by itself would only end again at the same place. */
export function isUnfinished(message: Message): boolean {
  const { reason, reasoning, steps, tool_calls } = message;
  const wasCut = reason === "length" || reason === "cancelled" || reason === "error";
  return wasCut && !steps && !tool_calls && Boolean(textOf(message) || reasoning);
}

/** A model that is not loaded gives no counts, and gets the benefit of the doubt. */
const hasRoom = ({ context = Infinity, prompt_tokens = 0 }: Checked) => context - prompt_tokens >= FEWEST_TOKENS;

/**
 * How to go on from the last reply, if it has filled the context. Continuing works only if something older can give
 * way, so the server is asked. `check` checks the turn that Continue would send, which depends on `settings`.
 */
export function useWayOn(
  chat: Chat | undefined,
  last: Message | undefined,
  check: (chat: Chat, reply: Message) => Promise<Checked>,
  settings: unknown,
): WayOn {
  const reply = last?.context_full && !last.erased ? last : undefined;
  const key = reply && isUnfinished(reply) && JSON.stringify([reply.id, settings]);
  const [known, setKnown] = useState<{ key: string; canContinue: boolean }>();

  useEffect(() => {
    if (!chat || !reply || !key) return;
    let isCurrent = true;
    check(chat, reply)
      // Any other refusal is explained when Continue is pressed.
      .then(hasRoom, (error) => !(error instanceof ChatError && error.code === "context_overflow"))
      .then((canContinue) => isCurrent && setKnown({ key, canContinue }));
    return () => {
      isCurrent = false;
    };
  }, [chat, key]);

  if (!key) return reply ? "askForLess" : "none";
  if (known?.key !== key) return "none";
  return known.canContinue ? "continue" : "askForLess";
}
