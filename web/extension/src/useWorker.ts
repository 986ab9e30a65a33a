import { useEffect, useRef, useState } from "preact/hooks";
import { type Message, randomId } from "warmchat-client";
import { explain, tooLate } from "../../ui/words";
import type { About, Question, Report, Request, View } from "./port";

const RECONNECT_AFTER = 100;
const MOVED_ON = "That question was for the earlier chat, so it has not been sent.";

/** The panel's side of the port. Connecting again wakes a worker that Chrome has stopped. */
export function useWorker(
  tab: string,
  onAccepted: (text: string, wasTakenBack: boolean) => void,
  onRefusal: (problem: string | undefined) => void,
) {
  const [view, setView] = useState<View>({ type: "view", state: "connecting" });
  const [messages, setMessages] = useState<Message[]>([]);
  const [about, setAbout] = useState<About>();
  const [asking, setAsking] = useState<string>();
  const port = useRef<chrome.runtime.Port>(undefined);
  const unanswered = useRef<Question>(undefined);
  /** The texts of the questions that were taken back, by turn. The server may have received them all the same. */
  const takenBack = useRef(new Map<string, string>());
  const stopping = useRef(false);

  const post = (request: Request) => port.current?.postMessage(request);
  const settle = () => {
    unanswered.current = undefined;
    setAsking(undefined);
  };

  const takeBack = () => {
    if (unanswered.current) takenBack.current.set(unanswered.current.turn, unanswered.current.text);
    post({ type: "stop" });
  };

  useEffect(() => {
    let session: string | undefined;
    const receive = (report: Report) => {
      if (report.type === "about") return setAbout(report);
      if (report.type === "refusal") return onRefusal(report.problem);
      if (report.type === "answer") {
        if (report.turn !== unanswered.current?.turn) return;
        if (report.problem) onRefusal(report.problem);
        else onAccepted(unanswered.current.text, false);
        settle();
        return;
      }
      setView(report);
      if (report.session !== session) setMessages([]);
      session = report.session;
      if (unanswered.current && unanswered.current.session !== session) {
        settle();
        onRefusal(MOVED_ON);
      }
      const { from, messages: changed } = report;
      if (changed) setMessages((shown) => [...shown.slice(0, from), ...changed]);
      for (const { turn } of changed ?? []) {
        const text = takenBack.current.get(turn);
        if (text === undefined) continue;
        takenBack.current.delete(turn);
        onRefusal(explain(tooLate(text)));
        onAccepted(text, true);
      }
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
    about,
    messages,
    /** The question that the server has not accepted yet. */
    asking,
    ask: (text: string) => {
      if (!view.session || unanswered.current?.text === text) return;
      if (unanswered.current) takeBack(); // the new wording replaces the one that waits
      unanswered.current = { type: "ask", turn: randomId(), session: view.session, text };
      stopping.current = false;
      setAsking(text);
      onRefusal(undefined);
      post(unanswered.current);
    },
    type: (text: string) => post({ type: "type", text }),
    pick: (model: string) => post({ type: "pick", model }),
    hurry: () => post({ type: "hurry" }),
    stop: () => {
      stopping.current = true;
      takeBack();
      settle();
    },
    restart: () => {
      settle();
      onRefusal(undefined);
      post({ type: "restart" });
    },
  };
}
