import { ArrowUp, Square } from "lucide-preact";
import type { ComponentChildren, Ref, RefObject } from "preact";
import { useEffect, useLayoutEffect, useRef } from "preact/hooks";

interface AreaProps {
  value: string;
  label: string;
  placeholder?: string;
  area: RefObject<HTMLTextAreaElement | null> & Ref<HTMLTextAreaElement>;
  onInput(value: string): void;
  onSubmit(): void;
}

export const isTouch = () => matchMedia("(pointer: coarse)").matches;

/** Safari ends a composition first, and marks its last key only with this code. */
const isComposing = (event: KeyboardEvent) => event.isComposing || event.keyCode === 229;

/** A press of Esc that nothing has used yet. A key that is held down counts once. */
export function isFreshEscape(event: KeyboardEvent): boolean {
  return event.key === "Escape" && !(event.repeat || event.defaultPrevented || isComposing(event));
}

/** A character that was typed where nothing takes it. Space is left out, as it scrolls and presses buttons. */
function isStrayCharacter(event: KeyboardEvent): boolean {
  const isShortcut = event.metaKey || (event.ctrlKey && !event.getModifierState("AltGraph"));
  const isTaken = (event.target as Element).closest?.("input:not([type=checkbox]), textarea, select, dialog, .editor");
  return /^\S$/u.test(event.key) && !isShortcut && !isTaken;
}

/** Grows with its text. Enter submits, except with Shift, in an IME composition, or on a touch keyboard. */
export function TextArea({ value, label, placeholder, area, onInput, onSubmit }: AreaProps) {
  // Through `rows`, not by measuring, which would lay the whole page out again at each key.
  const rows = CSS.supports("field-sizing", "content")
    ? 1
    : Math.min(8, value.split("\n").length + (value.length >> 6));
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    if (isTouch() && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    onSubmit();
  };
  return (
    <textarea
      ref={area}
      rows={rows}
      dir="auto"
      value={value}
      aria-label={label}
      placeholder={placeholder}
      onInput={(event) => onInput(event.currentTarget.value)}
      onKeyDown={onKeyDown}
    />
  );
}

interface Props {
  draft: string;
  placeholder: string;
  canSend: boolean;
  /** Then the text may be empty. */
  hasAttachments?: boolean;
  /** Controls to put before the text. */
  children?: ComponentChildren;
  /** Whether there is something to stop. */
  busy: boolean;
  onInput(value: string): void;
  onSend(): void;
  onStop(): void;
}

export function Composer({
  draft,
  placeholder,
  canSend,
  hasAttachments,
  busy,
  children,
  onInput,
  onSend,
  onStop,
}: Props) {
  const area = useRef<HTMLTextAreaElement>(null);
  const focusUnlessTouch = () => {
    if (!isTouch()) area.current?.focus();
  };
  useLayoutEffect(focusUnlessTouch, []);
  const onStopClick = () => {
    onStop();
    focusUnlessTouch(); // the button is about to go
  };
  // Wherever the focus is, typing goes into the box, and Esc stops unless it is closing something else.
  const stop = useRef(onStop);
  stop.current = onStop;
  useEffect(() => {
    const onKeyDown = (event: KeyboardEvent) => {
      if (isFreshEscape(event) && !(event.target as Element).closest?.("dialog, nav")) stop.current();
      if (isStrayCharacter(event)) area.current?.focus();
    };
    addEventListener("keydown", onKeyDown);
    return () => removeEventListener("keydown", onKeyDown);
  }, []);

  const sendable = canSend && (hasAttachments || draft.trim() !== "");
  const submit = () => {
    if (sendable) onSend();
    area.current?.focus();
  };
  return (
    <div class="composer">
      {children}
      <TextArea
        area={area}
        value={draft}
        label="Message"
        placeholder={placeholder}
        onInput={onInput}
        onSubmit={submit}
      />
      {/* Never in the place of Send, where the second half of a double click would land on it. */}
      {busy && (
        <button type="button" class="round stop" aria-label="Stop" title="Stop (Esc)" onClick={onStopClick}>
          <Square size={13} fill="currentColor" aria-hidden="true" />
        </button>
      )}
      <button type="button" class="round" aria-label="Send" title="Send (Enter)" disabled={!sendable} onClick={submit}>
        <ArrowUp size={18} aria-hidden="true" />
      </button>
    </div>
  );
}

/** What is left of a draft once `sent` has been accepted: whatever was typed in the meantime. */
export function unsent(draft: string, sent: string): string {
  return draft.startsWith(sent) ? draft.slice(sent.length) : draft;
}
