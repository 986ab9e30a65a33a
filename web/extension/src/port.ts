// What the panel and the worker say to each other. The port's name is the tab's id.

import type { Message, State, Status } from "warmchat-client";
import type { Offer } from "../../ui/models";

export interface Question {
  type: "ask";
  /** Chosen by the panel, which asks again if the worker dies before it answers. */
  turn: string;
  /** The chat that it was typed in. It is never sent to another. */
  session: string;
  text: string;
}

export type Request =
  | Question
  | { type: "type"; text: string }
  | { type: "pick"; model: string }
  | { type: "hurry" }
  | { type: "stop" }
  | { type: "restart" };

export interface View {
  type: "view";
  session?: string;
  state: State;
  status?: Status;
  problem?: string;
  /** Missing until the server has been reached. */
  models?: { offer: Offer; picked: string };
  /** The messages from this index on. Each replaces the one in its place, so nothing can be added twice. */
  from?: number;
  messages?: Message[];
}

/** What was read in the tab. */
export interface About {
  type: "about";
  kind: "page" | "selection" | "nothing";
  title: string;
  /** What the model gets of it. */
  text: string;
  lengthRead: number;
  /** Of all that there was to read. */
  length: number;
  leftOut: string;
  closedFrames: number;
  /** The chat began because the one before it was deleted. */
  replacesDeleted: boolean;
  hasLeft: boolean;
  isInClosedFrame: boolean;
}

export type Report =
  View | About | { type: "answer"; turn: string; problem?: string } | { type: "refusal"; problem: string };
