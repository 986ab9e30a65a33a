import { ArrowDown } from "lucide-preact";
import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { IconButton } from "./IconButton";

const NEAR_END = 24;

interface Props {
  children: ComponentChildren;
  /** Each new value brings the end back into view. */
  jumps: number;
}

/** Follows its growing content, unless the reader has scrolled up. */
export function Scroller({ children, jumps }: Props) {
  const view = useRef<HTMLElement>(null);
  const following = useRef(true);
  const top = useRef(0);
  const width = useRef(0);
  const [away, setAway] = useState(false);

  const notice = (element: HTMLElement) => {
    const gap = element.scrollHeight - element.clientHeight - element.scrollTop;
    // At a new width, as when a phone is turned, the browser scrolls by itself to keep the same text in view.
    const moved = element.offsetWidth === width.current ? element.scrollTop - top.current : 0;
    width.current = element.offsetWidth;
    // Content that shrinks also moves the view up, but leaves it at the end.
    if (moved < 0 && gap > 1) following.current = false;
    else if (gap <= (moved > 0 ? NEAR_END : 1)) following.current = true;
    top.current = element.scrollTop;
    setAway(!following.current);
  };
  const jump = () => {
    const element = view.current;
    if (!element) return;
    element.scrollTop = element.scrollHeight;
    top.current = element.scrollTop;
    following.current = true;
    setAway(false);
  };

  /** A control that changes the height of things stays under the pointer. */
  const keepInPlace = ({ target }: Event) => {
    const control = (target as Element).closest("summary, [data-stays]");
    const element = view.current;
    if (!control || !element) return;
    const before = control.getBoundingClientRect().top;
    following.current = false;
    requestAnimationFrame(() => {
      if (control.isConnected) element.scrollTop += control.getBoundingClientRect().top - before;
      notice(element);
    });
  };

  useLayoutEffect(jump, [jumps]);
  useLayoutEffect(() => {
    const element = view.current;
    if (!element?.firstElementChild) return;
    const observer = new ResizeObserver(() => {
      notice(element); // the reader's scroll event may not have been delivered yet
      if (following.current) jump();
    });
    observer.observe(element);
    observer.observe(element.firstElementChild);
    return () => observer.disconnect();
  }, []);

  return (
    <div class="scroller">
      <section
        ref={view}
        // biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard must be able to scroll it
        tabIndex={0}
        aria-label="Conversation"
        onScroll={(event) => notice(event.currentTarget)}
        onClickCapture={keepInPlace}
      >
        <div class="column">{children}</div>
      </section>
      {away && <IconButton icon={ArrowDown} label="Jump to the latest message" class="jump" onClick={jump} />}
    </div>
  );
}
