import { useEffect, useRef } from "preact/hooks";

interface Actions {
  onNew(): void;
  onSearch(): void;
}

/** Keys for the list of chats, which in a long chat is hundreds of presses of Tab away from the message box. */
export function useShortcuts(actions: Actions): void {
  const latest = useRef(actions);
  latest.current = actions;
  useEffect(() => {
    // On a Mac, Ctrl+K edits text.
    const modifier = navigator.userAgent.includes("Mac") ? "metaKey" : "ctrlKey";
    const onKeyDown = (event: KeyboardEvent) => {
      if (!event[modifier] || event.altKey || document.querySelector("dialog[open]")) return;
      const key = event.key.toLowerCase();
      const action = event.shiftKey ? key === "o" && latest.current.onNew : key === "k" && latest.current.onSearch;
      if (!action) return;
      event.preventDefault();
      action();
    };
    addEventListener("keydown", onKeyDown);
    return () => removeEventListener("keydown", onKeyDown);
  }, []);
}
