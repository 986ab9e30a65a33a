import { ChatError } from "./errors.js";
import type { Message, Send, TokenScore } from "./protocol.js";
import { textOf } from "./transcript.js";

/** What a saved cursor holds of a turn. */
export interface Place {
  key: string;
  /** Until the server accepts it. */
  frame?: Send;
  /** Once the server has accepted it. */
  messageId?: string;
  /** How much of the text the app has had. */
  read: number;
}

/** A turn as the chat keeps it. `Reply` is the app's view of it. */
export class Turn {
  readonly place: Place;
  readonly sent = Date.now();
  readonly tokens: TokenScore[] = [];
  /** As sent, if this chat sent it. */
  readonly frameText: string | undefined;
  text = "";
  cancelled = false;
  outcome: Message | Error | undefined;
  #waiting: (() => void)[] = [];

  constructor(place: Place) {
    this.place = place;
    this.frameText = place.frame && JSON.stringify(place.frame);
  }

  changed(): Promise<void> {
    return new Promise((resolve) => this.#waiting.push(resolve));
  }

  /** Take in the reply as the server now has it. */
  update(message: Message): void {
    const text = textOf(message);
    const running = message.reason === null;
    this.place.messageId = message.id;
    delete this.place.frame;
    if (text.startsWith(this.text)) {
      this.text = text;
      this.settle(running ? undefined : message);
    } else if (!(running && this.text.startsWith(text))) {
      // A store that lost its tail may yet write the same text again; this one has not.
      this.settle(new ChatError("lost", "the server lost the end of this reply, and now has a different one"));
    }
  }

  settle(outcome: Message | Error | undefined): void {
    this.outcome = outcome;
    for (const resolve of this.#waiting.splice(0)) resolve();
  }
}
