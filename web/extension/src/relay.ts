import { type Chat, type Message, randomId, type Status } from "warmchat-client";
import { keepConnecting } from "../../ui/keepConnecting";
import { loadAhead } from "../../ui/models";
import { explain, needsToken, wasDeleted } from "../../ui/words";
import { ask, excerptRead, prepare } from "./ask";
import { excerpt } from "./excerpt";
import { shownMessages } from "./messages";
import { amendTopic, ensureTopic, hasLeft, refreshed, startAfresh } from "./page";
import type { Question, Report, Request, View } from "./port";
import { DEFAULTS, loadModel, loadSettings, loadTopic, SETTINGS, saveModel, type Topic, topicName } from "./stored";

/** Holds one panel's socket. It keeps nothing that a new one could not get from storage and from the server. */
export class Relay {
  readonly #port: chrome.runtime.Port;
  readonly #tab: number;
  readonly #closing = new AbortController();
  #asking = new AbortController();
  #gone = false;
  #settings = DEFAULTS;
  #topic: Topic | undefined;
  #chat: Chat | undefined;
  #model = "";
  #shown: Message[] = [];

  constructor(port: chrome.runtime.Port) {
    this.#port = port;
    this.#tab = Number(port.name);
  }

  start(): void {
    const onChanged = (changes: Record<string, chrome.storage.StorageChange>) => {
      const change = changes[topicName(this.#tab)];
      const topic = change?.newValue as Topic | undefined;
      // The panel connects again at once, and gets a relay with the new chat or options.
      if (SETTINGS in changes || (change && topic?.session !== this.#topic?.session)) leave();
      else if (topic) this.#onPageRead(topic);
    };
    const onUpdated = (tab: number) => tab === this.#tab && this.#showPage();
    const leave = async () => {
      this.#gone = true;
      this.#port.disconnect();
      chrome.storage.onChanged.removeListener(onChanged);
      chrome.tabs.onUpdated.removeListener(onUpdated);
      // With no socket attached, the server would cancel a long reply.
      const running = this.#chat?.state === "open" ? this.#chat.running() : undefined;
      await running?.result().catch(() => {});
      this.#closing.abort();
    };
    chrome.storage.onChanged.addListener(onChanged);
    chrome.tabs.onUpdated.addListener(onUpdated);
    this.#port.onDisconnect.addListener(leave);

    const opening = this.#open();
    opening.catch((error) => this.#show({ state: "closed", problem: describe(error) }));
    this.#port.onMessage.addListener((request: Request) => this.#handle(request, opening));
  }

  async #open(): Promise<Chat | undefined> {
    this.#topic = await ensureTopic(this.#tab);
    this.#show({ state: "connecting" });
    await this.#showPage();
    this.#settings = await loadSettings();
    const { url, token } = this.#settings;
    const picked = await loadModel();
    if (this.#gone) return undefined; // the topic may be older than these settings
    const onStatus = (status: Status) => this.#chat || this.#show({ state: "connecting", status });
    const onAway = () => this.#show({ state: "reconnecting", problem: `No warmchat server answers at ${url}.` });
    const options = { session: this.#topic.session, token, signal: this.#closing.signal, onStatus };
    const chat = await keepConnecting(url, options, onAway);
    this.#model = picked && chat.models.some(({ name }) => name === picked) ? picked : chat.modelAt();
    this.#chat = chat;
    chat.subscribe(() => {
      if (!wasDeleted(chat.error)) this.#showChat(chat);
      else amendTopic(this.#tab, chat.session, { session: randomId(), replacesDeleted: true });
    });
    this.#showChat(chat);
    this.#onPageRead(this.#topic);
    return chat;
  }

  async #handle(request: Request, opening: Promise<Chat | undefined>): Promise<void> {
    if (request.type === "ask") return this.#answer(request, opening);
    if (request.type === "pick") return this.#pick(request.model);
    if (request.type === "type") return this.#prepare(request.text);
    if (request.type === "hurry") return this.#chat?.running()?.answerNow();
    this.#asking.abort();
    this.#asking = new AbortController();
    this.#chat?.running()?.cancel();
    if (request.type === "restart") await startAfresh(this.#tab);
  }

  async #answer(question: Question, opening: Promise<Chat | undefined>): Promise<void> {
    const { signal } = this.#asking;
    try {
      // The page is read at once, as the question is about what the user sees now, however long the server takes.
      const topic = await loadTopic(this.#tab);
      if (topic?.session !== question.session) return; // the panel finds that out from its view
      const page = await refreshed(this.#tab, topic);
      const chat = await opening;
      if (!chat || this.#gone) return;
      if (page?.id !== topic.page?.id) await amendTopic(this.#tab, topic.session, { page });
      await ask(chat, page, this.#model, question, signal);
      this.#post({ type: "answer", turn: question.turn });
      await this.#showPage();
    } catch (error) {
      if (wasDeleted(this.#chat?.error)) return; // the panel finds that out from its next view
      this.#post({ type: "answer", turn: question.turn, problem: describe(error) });
    }
  }

  async #pick(model: string): Promise<void> {
    const [chat, before] = [this.#chat, this.#model];
    if (!chat) return;
    this.#model = model;
    this.#showChat(chat);
    try {
      if (await loadAhead(chat, model)) await saveModel(model);
    } catch (error) {
      if (this.#model === model) this.#model = before;
      this.#post({ type: "refusal", problem: describe(error) });
    }
    this.#showChat(chat);
    if (this.#topic) this.#onPageRead(this.#topic);
  }

  #onPageRead(topic: Topic): void {
    this.#topic = topic;
    this.#prepare(undefined);
    this.#showPage();
  }

  #prepare(typed: string | undefined): void {
    if (this.#chat && this.#settings.readAhead) prepare(this.#chat, this.#topic?.page, this.#model, typed);
  }

  #showChat(chat: Chat): void {
    const messages = shownMessages(chat);
    const differs = messages.findIndex((message, index) => message !== this.#shown[index]);
    const from = differs < 0 ? messages.length : differs;
    this.#shown = messages;
    const away = `The server at ${this.#settings.url} has stopped answering. The chat goes on once it is back.`;
    this.#show({
      state: chat.state,
      status: chat.status,
      problem: chat.error ? describe(chat.error) : chat.state === "reconnecting" ? away : undefined,
      models: {
        offer: { model: chat.model, models: chat.models, modelPatterns: chat.modelPatterns },
        picked: this.#model,
      },
      from,
      messages: messages.slice(from),
    });
  }

  async #showPage(): Promise<void> {
    const isElsewhere = this.#topic !== undefined && (await hasLeft(this.#tab, this.#topic));
    if (!this.#topic) return;
    const { page, replacesDeleted = false } = this.#topic;
    const read =
      page && (this.#chat ? excerptRead(this.#chat, page, this.#model) : excerpt(page.sections, page.length));
    this.#post({
      type: "about",
      kind: page ? (page.isSelection ? "selection" : "page") : "nothing",
      title: page?.title ?? "",
      text: read?.text ?? "",
      lengthRead: read?.length ?? 0,
      length: page?.length ?? 0,
      leftOut: page?.leftOut ?? "",
      closedFrames: page?.closedFrames ?? 0,
      replacesDeleted,
      hasLeft: isElsewhere,
      isInClosedFrame: page?.isInClosedFrame ?? false,
    });
  }

  #show(view: Omit<View, "type" | "session">): void {
    this.#post({ type: "view", session: this.#topic?.session, ...view });
  }

  #post(report: Report): void {
    if (!this.#gone) this.#port.postMessage(report);
  }
}

function describe(error: unknown): string {
  return needsToken(error) ? "The server needs a valid token." : explain(error);
}
