import { useEffect, useRef, useState } from "preact/hooks";
import { type Message, randomId } from "warmchat-client";
import type { Question, Report, Request, View } from "./port";

const RECONNECT_AFTER = 100;

/** The panel's side of the port. Connecting again wakes a worker that Chrome has stopped. */
export function useWorker(tab: string, onAnswer: (question: Question, problem: string | undefined) => void) {
  const [view, setView] = useState<View>({ type: "view", state: "connecting" });
  const [messages, setMessages] = useState<Message[]>([]);
  const [asking, setAsking] = useState(false);
  const port = useRef<chrome.runtime.Port>(undefined);
  const unanswered = useRef<Question>(undefined);
  const stopping = useRef(false);

  const post = (request: Request) => port.current?.postMessage(request);
  const settle = () => {
    unanswered.current = undefined;
    setAsking(false);
  };

  useEffect(() => {
    let session: string | undefined;
    const receive = (report: Report) => {
      if (report.type === "answer") {
        if (report.turn !== unanswered.current?.turn) return;
        onAnswer(unanswered.current, report.problem);
        settle();
        return;
      }
      setView(report);
      if (report.session !== session) setMessages([]);
      session = report.session;
      const { from, messages: changed } = report;
      if (changed) setMessages((shown) => [...shown.slice(0, from), ...changed]);
      // A stop may have gone down with the worker.
      if (stopping.current && from === 0 && changed?.at(-1)?.reason === null) post({ type: "stop" });
      if (changed?.at(-1)?.reason) stopping.current = false;
    };
    const connect = () => {
      port.current = chrome.runtime.connect({ name: tab });
      port.current.onMessage.addListener(receive);
      port.current.onDisconnect.addListener(() => {
        void chrome.runtime.lastError; // read, so that Chrome does not report it
        port.current = undefined;
        setTimeout(connect, RECONNECT_AFTER);
      });
      if (unanswered.current) post(unanswered.current);
    };
    connect();
  }, [tab]);

  return {
    view,
    messages,
    asking,
    ask: (text: string) => {
      if (unanswered.current) return;
      unanswered.current = { type: "ask", turn: randomId(), text };
      stopping.current = false;
      setAsking(true);
      post(unanswered.current);
    },
    type: (text: string) => post({ type: "type", text }),
    stop: () => {
      stopping.current = true;
      settle();
      post({ type: "stop" });
    },
    restart: () => {
      settle();
      post({ type: "restart" });
    },
  };
}
