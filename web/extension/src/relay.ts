import { type Chat, type Message, randomId, type Status } from "warmchat-client";
import { keepConnecting } from "../../ui/keepConnecting";
import { explain, needsToken } from "../../ui/words";
import { ask, isCut, preparePage } from "./ask";
import type { Question, Report, Request, View } from "./port";
import { loadSettings, loadTopic, SETTINGS, saveTopic, type Topic, topicName } from "./stored";

/** Holds one panel's socket. It keeps nothing that a new one could not get from storage and from the server. */
export class Relay {
  readonly #port: chrome.runtime.Port;
  readonly #tab: number;
  readonly #closing = new AbortController();
  #asking = new AbortController();
  #gone = false;
  #readAhead = false;
  #topic: Topic | undefined;
  #chat: Chat | undefined;
  #shown: Message[] = [];

  constructor(port: chrome.runtime.Port) {
    this.#port = port;
    this.#tab = Number(port.name);
  }

  start(): void {
    const onChanged = (changes: object) => {
      // The panel connects again at once, and gets a relay with the new topic or options.
      if (SETTINGS in changes || topicName(this.#tab) in changes) leave();
    };
    const leave = async () => {
      this.#gone = true;
      this.#port.disconnect();
      chrome.storage.onChanged.removeListener(onChanged);
      // With no socket attached, the server would cancel a long reply.
      if (this.#chat?.state === "open")
        await this.#chat
          .running()
          ?.result()
          .catch(() => {});
      this.#closing.abort();
    };
    chrome.storage.onChanged.addListener(onChanged);
    this.#port.onDisconnect.addListener(leave);
    const opening = this.#open();
    opening.catch((error) => this.#show({ state: "closed", problem: describe(error) }));
    this.#port.onMessage.addListener((request: Request) => this.#handle(request, opening));
  }

  async #open(): Promise<Chat | undefined> {
    this.#topic = await loadTopic(this.#tab);
    this.#show({ state: "connecting" });
    if (!this.#topic) return undefined;
    const { url, token, readAhead } = await loadSettings();
    this.#readAhead = readAhead;
    const onStatus = (status: Status) => this.#chat || this.#show({ state: "connecting", status });
    const onAway = () => this.#show({ state: "reconnecting", problem: `No warmchat server answers at ${url}.` });
    const options = { session: this.#topic.session, token, signal: this.#closing.signal, onStatus };
    const chat = await keepConnecting(url, options, onAway);
    this.#chat = chat;
    chat.subscribe(() => this.#showChat(chat));
    this.#showChat(chat);
    if (readAhead && this.#topic.page && !chat.messages.size) preparePage(chat, this.#topic.page);
    return chat;
  }

  async #handle(request: Request, opening: Promise<Chat | undefined>): Promise<void> {
    if (request.type === "ask") return this.#answer(request, opening);
    if (request.type === "type") {
      const chat = await opening.catch(() => undefined);
      if (this.#readAhead && chat?.messages.size) chat.prepare(request.text);
      return;
    }
    this.#asking.abort();
    this.#asking = new AbortController();
    this.#chat?.running()?.cancel();
    if (request.type !== "restart") return;
    const page = this.#topic?.latest;
    await saveTopic(this.#tab, { session: randomId(), page, latest: page });
  }

  async #answer(question: Question, opening: Promise<Chat | undefined>): Promise<void> {
    const { signal } = this.#asking;
    try {
      const chat = await opening;
      if (!chat) return;
      await ask(chat, this.#topic?.page, question, signal);
      this.#post({ type: "answer", turn: question.turn });
    } catch (error) {
      this.#post({ type: "answer", turn: question.turn, problem: describe(error) });
    }
  }

  #showChat(chat: Chat): void {
    // The page's own text comes first, and is not for showing.
    const messages = chat.history().slice(this.#topic?.page ? 1 : 0);
    const differs = messages.findIndex((message, index) => message !== this.#shown[index]);
    const from = differs < 0 ? messages.length : differs;
    this.#shown = messages;
    const problem = chat.error && describe(chat.error);
    this.#show({ state: chat.state, status: chat.status, problem, from, messages: messages.slice(from) });
  }

  #show(view: Omit<View, "type" | "about" | "session">): void {
    const page = this.#topic?.page;
    const kind = page ? (page.isSelection ? "selection" : "page") : "nothing";
    const about = this.#topic && ({ title: page?.title ?? "", kind, isCut: isCut(this.#chat?.history()[0]) } as const);
    this.#post({ type: "view", session: this.#topic?.session, about, ...view });
  }

  #post(report: Report): void {
    if (!this.#gone) this.#port.postMessage(report);
  }
}

function describe(error: unknown): string {
  return needsToken(error) ? "The server needs a valid token." : explain(error);
}
