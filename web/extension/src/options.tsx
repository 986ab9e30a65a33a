import { render } from "preact";
import { useState } from "preact/hooks";
import { ChatError, connect, Sessions } from "warmchat-client";
import "../../ui/base.css";
import { explain, needsToken } from "../../ui/words";
import "./options.css";
import { DEFAULTS, loadSettings, type Settings, saveSettings } from "./stored";

/** The options are saved before they are tried, as the server may be off or slow. A malformed address is not saved. */
async function saveAndTry(settings: Settings): Promise<string> {
  try {
    new Sessions(settings.url); // which checks the address
  } catch (error) {
    return `Not saved: ${(error as ChatError).message}.`;
  }
  await saveSettings(settings);
  try {
    const chat = await connect(settings.url, { token: settings.token, signal: AbortSignal.timeout(5000) });
    chat.close();
    return `Saved. Connected to ${chat.model}.`;
  } catch (error) {
    if (needsToken(error)) return "Saved. But the server needs a valid token.";
    return `Saved. ${error instanceof ChatError ? explain(error) : "The server is not ready yet."}`;
  }
}

function Options({ saved }: { saved: Settings }) {
  const [outcome, setOutcome] = useState("");
  const save = (fields: FormData) => {
    setOutcome("Connecting…");
    const settings = {
      url: String(fields.get("url")).trim() || DEFAULTS.url,
      token: String(fields.get("token")).trim(),
      readAhead: fields.has("readAhead"),
    };
    saveAndTry(settings).catch(explain).then(setOutcome);
  };
  return (
    <form
      onSubmit={(event) => {
        event.preventDefault();
        save(new FormData(event.currentTarget));
      }}
    >
      <h1>warmchat options</h1>
      <label>
        Server address
        <input name="url" defaultValue={saved.url} placeholder={DEFAULTS.url} spellcheck={false} />
        <small>The pages that you chat about are sent there. Use wss:// for another machine.</small>
      </label>
      <label>
        Token
        <input name="token" type="password" defaultValue={saved.token} autocomplete="off" />
        <small>An API key or JWT, if the server needs one. It stays in this browser profile.</small>
      </label>
      <label class="check">
        <input name="readAhead" type="checkbox" defaultChecked={saved.readAhead} />
        Let the server read the page and my typing before I send
      </label>
      <div class="buttons">
        <p role="status">{outcome}</p>
        <button type="submit" class="primary">
          Save
        </button>
      </div>
    </form>
  );
}

loadSettings().then(
  (saved) => render(<Options saved={saved} />, document.body),
  (error) => render(<p role="alert">{explain(error)}</p>, document.body),
);
