import { type Chat, ChatError, type ConnectOptions, connect } from "warmchat-client";

const RETRY_AFTER = 1000;
const PASSING = [1001, 1012, 1013];

/** Like `connect`, but it waits for a server that is not up yet, and never gives up on one that goes away. */
export async function keepConnecting(url: string, options: ConnectOptions, onAway: () => void): Promise<Chat> {
  for (;;) {
    try {
      return await connect(url, { ...options, retryFor: Number.POSITIVE_INFINITY });
    } catch (error) {
      if (!(error instanceof ChatError && (error.code === "unreachable" || PASSING.includes(error.closeCode ?? 0)))) {
        throw error;
      }
    }
    onAway();
    await new Promise((resolve) => setTimeout(resolve, RETRY_AFTER));
  }
}
