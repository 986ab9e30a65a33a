"use client";

import { useInsertionEffect, useMemo, useRef, useSyncExternalStore } from "react";
import { currentToken } from "../address.js";
import type { ConnectOptions } from "../connect.js";
import type { Part } from "../content.js";
import { ChatError } from "../errors.js";
import type { Input, SendOptions } from "../outgoing.js";
import type { Options } from "../protocol.js";
import type { Reply } from "../reply.js";
import { ChatStore, type View } from "./store.js";

export interface WarmchatOptions extends Pick<ConnectOptions, "token" | "codec" | "retryFor"> {
  /** The same id after a reload brings the conversation back. */
  session: string;
  /** For every turn, and for read-ahead. */
  options?: Options;
}

/** None of these rejects. A turn that is refused resolves to `undefined`, and sets `error`. */
export interface Actions {
  /** Stops a running reply first. */
  send(input: Input, fields?: Omit<SendOptions, "signal">): Promise<Reply | undefined>;
  /** Call it with the text so far, at every key. */
  prepare(input: Input): void;
  stop(): void;
  /** Ask the model to stop reasoning, and answer. */
  answerNow(): void;
  /** Answer one of `tools` whose status is `confirm`. */
  confirm(call: string, allow: boolean): void;
  edit(id: string, content: string | Part[]): Promise<Reply | undefined>;
  /** A new version of a reply, by default the last one. */
  regenerate(id?: string): Promise<Reply | undefined>;
}

export type Warmchat = View & Actions;

function actionsOn(store: ChatStore, options: () => Options | undefined): Actions {
  return {
    send: (input, fields) =>
      store.start((chat, signal) =>
        chat.send(input, { interrupt: true, ...fields, options: { ...options(), ...fields?.options }, signal }),
      ),
    prepare: (input) => void store.use((chat) => chat.prepare(input || [], { options: options() })),
    stop: () => store.stop(),
    answerNow: () => store.view().chat?.running()?.answerNow(),
    confirm: (call, allow) => store.view().chat?.confirm(call, allow),
    edit: (id, content) =>
      store.start((chat, signal) => chat.edit(id, content, { options: options(), interrupt: true, signal })),
    regenerate: (id) =>
      store.start((chat, signal) => {
        const old = chat.messages.get(id ?? chat.head);
        if (!old) throw new ChatError("invalid", "there is no reply to regenerate", { field: "message" });
        const parent = old.role === "assistant" ? old.parent : old.id;
        return chat.send(undefined, { parent, options: { ...old.options, ...options() }, interrupt: true, signal });
      }),
  };
}

/** One conversation. The component is drawn again as it changes, and its actions keep their identity. */
export function useWarmchat(url: string, given: WarmchatOptions): Warmchat {
  const latest = useRef(given);
  useInsertionEffect(() => {
    latest.current = given;
  });
  const { session, codec, retryFor = Number.POSITIVE_INFINITY } = given;
  // A function is often new at each render, so only a new string is a reason to connect again.
  const fixedToken = typeof given.token === "string" ? given.token : undefined;
  const { store, actions } = useMemo(() => {
    const token = fixedToken ?? (() => currentToken(latest.current.token));
    const store = new ChatStore(url, { session, token, codec, retryFor });
    return { store, actions: actionsOn(store, () => latest.current.options) };
  }, [url, session, fixedToken, codec, retryFor]);
  return { ...useSyncExternalStore(store.subscribe, store.view, store.view), ...actions };
}
