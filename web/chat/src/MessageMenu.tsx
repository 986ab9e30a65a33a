import { Eraser, GitFork } from "lucide-preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import type { Message } from "warmchat-client";
import "./messageMenu.css";

const MARGIN = 8;

/** A fork that ended amid tool calls would have calls with no results, or results with no answer. */
const canFork = ({ role, tool_calls }: Message) => role !== "tool" && !tool_calls;
const canErase = ({ erased }: Message) => !erased;

export const hasMenu = (message: Message) => message.reason !== null && (canFork(message) || canErase(message));

/** Below the anchor, or above it if there is no room, and always inside the window. */
function place(menu: HTMLElement, anchor: Element): void {
  const { left, top, bottom } = anchor.getBoundingClientRect();
  const { offsetWidth: width, offsetHeight: height } = menu;
  menu.style.left = `${Math.max(MARGIN, Math.min(left, innerWidth - width - MARGIN))}px`;
  menu.style.top = `${Math.max(MARGIN, bottom + height + MARGIN > innerHeight ? top - height : bottom)}px`;
}

function moveFocus(menu: HTMLElement, event: KeyboardEvent): void {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const items = [...menu.querySelectorAll("button")];
  items.at((items.indexOf(event.target as HTMLButtonElement) + step) % items.length)?.focus();
}

interface Props {
  message: Message;
  /** The button that opened it. */
  anchor: Element;
  onFork(): void;
  onErase(): void;
  onClose(): void;
}

/** A message's rarer actions. It is a modal dialog, so the browser closes it on Esc and gives the focus back. */
export function MessageMenu({ message, anchor, onFork, onErase, onClose }: Props) {
  const menu = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => {
    if (!menu.current) return;
    menu.current.showModal();
    place(menu.current, anchor);
  }, []);

  const choose = (action: () => void) => () => {
    menu.current?.close();
    action();
  };
  return (
    <dialog
      ref={menu}
      class="menu"
      aria-label="More actions"
      onClose={onClose}
      onKeyDown={(event) => moveFocus(event.currentTarget, event)}
      // The buttons fill the dialog, so a click on the dialog itself is one on its backdrop.
      onClick={(event) => event.target === event.currentTarget && event.currentTarget.close()}
    >
      {canFork(message) && (
        <button type="button" onClick={choose(onFork)}>
          <GitFork size={16} aria-hidden="true" /> Fork a new chat from here
        </button>
      )}
      {canErase(message) && (
        <button type="button" class="failure" onClick={choose(onErase)}>
          <Eraser size={16} aria-hidden="true" /> Erase message…
        </button>
      )}
    </dialog>
  );
}
