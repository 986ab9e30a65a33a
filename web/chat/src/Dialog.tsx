import type { ComponentChildren } from "preact";
import { useId, useLayoutEffect, useRef, useState } from "preact/hooks";

interface Props {
  title: string;
  action: string;
  dangerous?: boolean;
  /** The focus starts on the title, and not in the first field, where it would bring up a phone's keyboard. */
  startsAtTitle?: boolean;
  children: ComponentChildren;
  /** A string, or a promise of one, says why it is refused. The dialog then stays open. */
  onSubmit(fields: FormData): unknown;
  onClose(): void;
}

/** A modal form. The browser keeps the focus inside it, and gives it back afterwards. */
export function Dialog({ title, action, dangerous, startsAtTitle, children, onSubmit, onClose }: Props) {
  const dialog = useRef<HTMLDialogElement>(null);
  const [refusal, setRefusal] = useState("");
  const heading = useId();
  useLayoutEffect(() => dialog.current?.showModal(), []);
  return (
    <dialog ref={dialog} aria-labelledby={heading} onClose={onClose}>
      <form
        onInput={() => setRefusal("")}
        onSubmit={async (event) => {
          event.preventDefault();
          const outcome = await onSubmit(new FormData(event.currentTarget));
          if (typeof outcome === "string") setRefusal(outcome);
          else dialog.current?.close();
        }}
      >
        <h2 id={heading} tabIndex={startsAtTitle ? -1 : undefined}>
          {title}
        </h2>
        {children}
        <footer>
          {refusal && (
            <p class="failure refusal" role="alert">
              {refusal}
            </p>
          )}
          <div class="buttons">
            <button type="button" onClick={() => dialog.current?.close()}>
              Cancel
            </button>
            <button type="submit" class={dangerous ? "danger" : "primary"}>
              {action}
            </button>
          </div>
        </footer>
      </form>
    </dialog>
  );
}
