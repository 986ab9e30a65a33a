import { useEffect, useState } from "preact/hooks";
import { randomId } from "warmchat-client";
import { explain } from "../../ui/words";
import { type Account, signOut } from "./account";
import { Conversation } from "./Conversation";
import { usePreferences } from "./preferences";
import { Sidebar, titleOf } from "./Sidebar";
import { importChat } from "./transfer";
import { useErasuresInOtherTabs } from "./useHistory";
import { useSessionList } from "./useSessionList";
import { useShortcuts } from "./useShortcuts";

/** The address always names a session, so a reload or a second tab finds the same one. */
function sessionInAddress(): string {
  if (!/^#[\w-]{1,128}$/.test(location.hash)) history.replaceState(null, "", `#${randomId()}`);
  return location.hash.slice(1);
}

const WIDE = "(width >= 48rem)"; // the list of chats is a drawer on anything narrower

const focusInList = (control: string) => document.querySelector<HTMLElement>(`nav ${control}`)?.focus();

/** The list of chats beside the open one. */
export function Workspace({ account, onRefused }: { account: Account; onRefused(error: unknown): void }) {
  const [session, setSession] = useState(sessionInAddress);
  const [preferences, savePreferences] = usePreferences(account.deviceStorage);
  const [problem, setProblem] = useState<unknown>();
  // Open, it names the control that gets the focus.
  const [drawer, setDrawer] = useState<false | "button" | "[type=search]">(false);
  const [found, setFound] = useState<{ message?: string }>();
  const [fork, setFork] = useState<{ id: string; source: string }>();
  const list = useSessionList(account, session);
  const title = titleOf(list.current);
  useErasuresInOtherTabs(account);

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
    if (title) document.title = `${title} · warmchat`;
    return () => {
      document.title = "warmchat";
    };
  }, [title]);

  useEffect(() => {
    if (!drawer) return;
    focusInList(drawer);
    const wide = matchMedia(WIDE);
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
  const openNew = () => open(randomId());
  useShortcuts({
    onNew: openNew,
    onSearch: () => (drawer || matchMedia(WIDE).matches ? focusInList("[type=search]") : setDrawer("[type=search]")),
  });
  const fail = (error: unknown) => {
    setProblem(error);
    setDrawer(false);
  };
  const remove = async (id: string) => {
    await account.sessions.delete(id);
    account.attachments.forgetChat(id);
    account.tabStorage.forgetChat(id);
    if (id === session) location.replace(`#${randomId()}`);
  };
  const openImport = ({ session, missingModels }: { session: string; missingModels: string[] }) => {
    const notice = `this server does not have ${missingModels.join(" or ")}, so the chat goes on with the default model`;
    // Opening a chat clears any problem, so this one is shown afterwards.
    if (missingModels.length) addEventListener("hashchange", () => fail(notice), { once: true });
    open(session);
  };
  const load = (file: File) =>
    importChat(account, file).then(openImport, (error) => fail(`“${file.name}” was not imported. ${explain(error)}`));

  return (
    <div class={drawer ? "page drawer" : "page"}>
      <Sidebar
        list={list}
        current={session}
        onOpen={({ message }) => {
          setFound({ message });
          setDrawer(false);
        }}
        onNew={openNew}
        onRename={(id, name) => account.sessions.rename(id, name).catch(fail).then(list.changed)}
        onDelete={(id) => remove(id).catch(fail).then(list.changed)}
        onImport={(file) => load(file).then(list.changed)}
        onSignOut={account.token ? () => signOut(account) : undefined}
        onHide={() => setDrawer(false)}
      />
      <button type="button" class="scrim" tabIndex={-1} aria-hidden="true" onClick={() => setDrawer(false)} />
      <Conversation
        key={session}
        account={account}
        session={session}
        title={title}
        found={found}
        forkedFrom={fork?.id === session ? fork.source : undefined}
        preferences={preferences}
        problem={problem}
        covered={Boolean(drawer)}
        onPreferences={savePreferences}
        onProblem={setProblem}
        onActivity={list.changed}
        onForked={(id) => {
          setFork({ id, source: session });
          open(id);
        }}
        onRefused={onRefused}
        onShowChats={() => setDrawer("button")}
      />
    </div>
  );
}
