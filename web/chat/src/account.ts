// Who is signed in. The page shows nothing private until the server has named the token's identity.

import { useEffect, useState } from "preact/hooks";
import { ChatError, randomId, Sessions } from "warmchat-client";
import { AttachmentLists } from "./attachmentList";
import { forget, PrivateStorage, recall, remember } from "./stored";
import { abandonImages, tendImages } from "./unsentImages";

const RETRY_AFTER = 1000;
const SIGN_OUTS = "warmchat.sign-outs";

/** An identity on the server that served this page. */
export interface Account {
  url: string;
  token: string | undefined;
  sessions: Sessions;
  deviceStorage: PrivateStorage;
  tabStorage: PrivateStorage;
  attachments: AttachmentLists;
}

/** Removes this tab's token, drafts and attachments, and notes that it has seen the latest sign-out. */
function clearTab(): void {
  forget("sessionStorage", () => true);
  remember("sessionStorage", "signedOut", recall("localStorage", "signedOut"));
}

/** A tab that was closed or asleep at a sign-out missed it, so it catches up here. */
function savedToken(): string | undefined {
  if (recall("sessionStorage", "signedOut") !== recall("localStorage", "signedOut")) clearTab();
  return recall("sessionStorage", "token") ?? recall("localStorage", "token");
}

function saveToken(token: string | undefined, forGood: boolean): void {
  remember("sessionStorage", "signedOut", recall("localStorage", "signedOut"));
  remember("sessionStorage", "token", !forGood && token);
  remember("localStorage", "token", forGood && token);
}

function leave(): void {
  clearTab();
  location.replace(".");
}

/** In every tab, this one included. Nothing that the user typed stays in the browser. */
export function signOut({ deviceStorage }: Account): void {
  deviceStorage.remember("preferences", undefined);
  remember("localStorage", "token", undefined);
  remember("localStorage", "signedOut", randomId());
  abandonImages();
  new BroadcastChannel(SIGN_OUTS).postMessage(null);
}

async function openAccount(token: string | undefined): Promise<Account> {
  const url = new URL(".", location.href).href;
  const sessions = new Sessions(url, { token });
  const identity = await sessions.identity();
  const deviceStorage = PrivateStorage.open("localStorage", identity);
  const tabStorage = PrivateStorage.open("sessionStorage", identity);
  const attachments = new AttachmentLists(identity, sessions, tabStorage);
  return { url, token, sessions, deviceStorage, tabStorage, attachments };
}

export function useAccount() {
  // A new object makes it ask the server again.
  const [credentials, setCredentials] = useState(() => ({ token: savedToken() }));
  const [outcome, setOutcome] = useState<{ account?: Account; error?: unknown }>({});

  useEffect(() => {
    let isCurrent = true;
    openAccount(credentials.token).then(
      (account) => isCurrent && setOutcome({ account }),
      (error) => {
        if (isCurrent) setOutcome({ error });
        if (!(error instanceof ChatError && error.code === "unreachable")) return;
        setTimeout(() => isCurrent && setCredentials({ ...credentials }), RETRY_AFTER);
      },
    );
    return () => {
      isCurrent = false;
    };
  }, [credentials]);

  useEffect(() => {
    const signOuts = new BroadcastChannel(SIGN_OUTS);
    signOuts.onmessage = leave;
    addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
    return () => signOuts.close();
  }, []);

  useEffect(tendImages, []);

  return {
    ...outcome,
    hasToken: Boolean(credentials.token),
    signIn: (token: string, forGood: boolean) => {
      saveToken(token, forGood);
      setOutcome({});
      setCredentials({ token });
    },
    /** The server no longer takes the token. */
    refuse: (error: unknown) => setOutcome({ error }),
  };
}
