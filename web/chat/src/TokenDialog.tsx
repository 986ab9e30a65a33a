import { Dialog } from "./Dialog";

interface Props {
  refused: boolean;
  onToken(token: string, forGood: boolean): void;
  onClose(): void;
}

export function TokenDialog({ refused, onToken, onClose }: Props) {
  return (
    <Dialog
      title="This server needs a token"
      action="Connect"
      onSubmit={(fields) => onToken(String(fields.get("token")).trim(), fields.has("remember"))}
      onClose={onClose}
    >
      {refused && (
        <p class="failure" role="alert">
          That token is wrong, or has expired.
        </p>
      )}
      <label>
        API key or JWT
        <input name="token" type="password" autocomplete="current-password" required />
      </label>
      <label class="check">
        <input name="remember" type="checkbox" />
        Remember it on this device
      </label>
    </Dialog>
  );
}
