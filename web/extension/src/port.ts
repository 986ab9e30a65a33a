// What the panel and the worker say to each other. The port's name is the tab's id.
import type { Message, State, Status } from "warmchat-client";

export interface Question {
  type: "ask";
  /** Chosen by the panel, which asks again if the worker dies before it answers. */
  turn: string;
  text: string;
}

export type Request = Question | { type: "type"; text: string } | { type: "stop" } | { type: "restart" };

export interface View {
  type: "view";
  session?: string;
  state: State;
  status?: Status;
  problem?: string;
  /** Missing until the page has been read. */
  about?: { title: string; kind: "page" | "selection" | "nothing"; isCut: boolean };
  /** The messages from this index on. Each replaces the one in its place, so nothing can be added twice. */
  from?: number;
  messages?: Message[];
}

export type Report = View | { type: "answer"; turn: string; problem?: string };
