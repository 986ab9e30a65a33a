import { useEffect, useState } from "preact/hooks";
import { randomId } from "warmchat-client";
import { explain } from "../../ui/words";
import { Conversation } from "./Conversation";
import { usePreferences } from "./preferences";
import { Sidebar, titleOf } from "./Sidebar";
import { server as currentServer, signIn } from "./server";
import { TokenDialog } from "./TokenDialog";
import { importChat } from "./transfer";
import { useSessionList } from "./useSessionList";

/** The address always names a session, so a reload or a second tab finds the same one. */
function sessionInAddress(): string {
  if (!/^#[\w-]{1,128}$/.test(location.hash)) history.replaceState(null, "", `#${randomId()}`);
  return location.hash.slice(1);
}

export function App() {
  const [server, setServer] = useState(currentServer);
  const [session, setSession] = useState(sessionInAddress);
  const [preferences, savePreferences] = usePreferences();
  const [problem, setProblem] = useState<unknown>();
  const [askingToken, setAskingToken] = useState(false);
  const [signIns, setSignIns] = useState(0);
  const [drawer, setDrawer] = useState(false);
  const list = useSessionList(server);
  const title = titleOf(list.sessions.find(({ id }) => id === session));

  useEffect(() => {
    const follow = () => {
      setSession(sessionInAddress());
      setProblem(undefined);
    };
    const onKeyDown = (event: KeyboardEvent) => event.key === "Escape" && setDrawer(false);
    addEventListener("hashchange", follow);
    addEventListener("keydown", onKeyDown);
    return () => {
      removeEventListener("hashchange", follow);
      removeEventListener("keydown", onKeyDown);
    };
  }, []);
  useEffect(() => {
    document.title = title ? `${title} · warmchat` : "warmchat";
  }, [title]);
  useEffect(() => {
    if (!drawer) return;
    document.querySelector<HTMLElement>("nav button")?.focus();
    const wide = matchMedia("(width >= 48rem)");
    wide.onchange = () => setDrawer(false);
    return () => {
      wide.onchange = null;
      document.querySelector<HTMLElement>("main .narrow")?.focus();
    };
  }, [drawer]);

  const open = (id: string) => {
    location.hash = id;
    setDrawer(false);
  };
  const fail = (error: unknown) => {
    setProblem(error);
    setDrawer(false);
  };
  const remove = async (id: string) => {
    await server.sessions.delete(id);
    if (id === session) location.replace(`#${randomId()}`);
  };
  const load = (file: File) =>
    importChat(server, file).then(open, (error) =>
      fail(`“${file.name}” was not imported. ${explain(error).slice(0, -1)}`),
    );

  return (
    <div class={drawer ? "page drawer" : "page"}>
      <Sidebar
        list={list}
        current={session}
        onNew={() => open(randomId())}
        onRename={(id, name) => server.sessions.rename(id, name).catch(fail).then(list.changed)}
        onDelete={(id) => remove(id).catch(fail).then(list.changed)}
        onImport={(file) => load(file).then(list.changed)}
        onSignOut={
          server.token
            ? () => {
                signIn("", false);
                location.replace(".");
              }
            : undefined
        }
        onHide={() => setDrawer(false)}
      />
      <button type="button" class="scrim" tabIndex={-1} aria-hidden="true" onClick={() => setDrawer(false)} />
      <Conversation
        key={`${session} ${signIns}`}
        server={server}
        session={session}
        title={title}
        preferences={preferences}
        problem={problem}
        covered={drawer}
        onPreferences={savePreferences}
        onProblem={setProblem}
        onActivity={list.changed}
        onNeedsToken={() => setAskingToken(true)}
        onShowChats={() => setDrawer(true)}
      />
      {askingToken && (
        <TokenDialog
          key={signIns}
          refused={Boolean(server.token)}
          onToken={(token, forGood) => {
            setAskingToken(false);
            setServer(signIn(token, forGood));
            setSignIns(signIns + 1);
          }}
          onClose={() => setAskingToken(false)}
        />
      )}
    </div>
  );
}
