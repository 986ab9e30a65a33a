import { useState } from "preact/hooks";
import logo from "../../ui/logo.svg";
import { explain, needsToken } from "../../ui/words";
import { useAccount } from "./account";
import { TokenDialog } from "./TokenDialog";
import { Workspace } from "./Workspace";

export function App() {
  const { account, error, hasToken, signIn, refuse } = useAccount();
  const [dismissed, setDismissed] = useState<unknown>();
  if (account) return <Workspace account={account} onRefused={refuse} />;
  if (error === undefined) return null;
  return (
    <main>
      <div class="welcome">
        <img src={logo} alt="" width={44} height={44} />
        <h2>{needsToken(error) ? "You are signed out" : "No connection"}</h2>
        {needsToken(error) ? (
          <button type="button" class="primary" onClick={() => setDismissed(undefined)}>
            Enter a token
          </button>
        ) : (
          <p role="alert">{explain(error)}</p>
        )}
      </div>
      {needsToken(error) && dismissed !== error && (
        <TokenDialog refused={hasToken} onToken={signIn} onClose={() => setDismissed(error)} />
      )}
    </main>
  );
}
