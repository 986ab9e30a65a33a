import type { UIMessageChunk } from "ai";
import type { Chat } from "../chat.js";
import type { Piece, Reply } from "../reply.js";
import { ToolChunks } from "./tools.js";

type Emit = (chunk: UIMessageChunk) => void;

const FINISH_REASONS = {
  stop: "stop",
  length: "length",
  tool_calls: "tool-calls",
  cancelled: "other",
  error: "error",
} as const;

async function write(chat: Chat, reply: Reply, emit: Emit): Promise<void> {
  let part: { kind: Piece["kind"]; id: string } | undefined;
  let count = 0;
  const endPart = () => {
    if (part) emit({ type: `${part.kind}-end`, id: part.id });
    part = undefined;
  };
  const steps = () => chat.steps(reply.messageId ?? "");
  const tools = new ToolChunks();
  const writeTools = () => {
    for (const chunk of tools.news(chat, steps())) {
      endPart();
      emit(chunk);
    }
  };
  emit({ type: "start", messageId: steps()[0]?.id });
  writeTools();
  const unsubscribe = chat.subscribe(writeTools);
  reply.result().then(unsubscribe, unsubscribe);
  for await (const { kind, text } of reply.withReasoning()) {
    if (part?.kind !== kind) {
      endPart();
      part = { kind, id: String(count++) };
      emit({ type: `${kind}-start`, id: part.id });
    }
    emit({ type: `${kind}-delta`, id: part.id, delta: text });
  }
  endPart();
  const { reason, error } = await reply.result();
  if (reason === "error") emit({ type: "error", errorText: error ?? "the reply failed" });
  else emit({ type: "finish", finishReason: FINISH_REASONS[reason ?? "stop"] });
}

/** A reply from its start, as the chunks that `useChat` reads. */
export function chunksOf(chat: Chat, reply: Reply): ReadableStream<UIMessageChunk> {
  let isRead = true;
  return new ReadableStream({
    start(controller) {
      write(chat, reply, (chunk) => isRead && controller.enqueue(chunk)).then(
        () => isRead && controller.close(),
        (error) => controller.error(error),
      );
    },
    cancel() {
      isRead = false;
    },
  });
}
