import { Folded } from "../../ui/Folded";
import { count } from "../../ui/words";
import type { About } from "./port";

/** What the model gets of the tab, and what it does not. */
export function PageText({ about: { kind, text, lengthRead, length, leftOut, closedFrames } }: { about: About }) {
  const source = kind === "page" ? "this page" : "your selection";
  const isCut = lengthRead < length;
  const label = isCut
    ? `Too long for this model: read ${count(lengthRead)} of ${count(length)} characters`
    : `Read ${count(length)} characters of ${source}`;
  const frames = closedFrames === 1 ? "a frame from another site" : `${closedFrames} frames from other sites`;
  if (kind === "nothing") return null;
  return (
    <div class="reading">
      <Folded class="page-text" label={label} text={text} />
      {isCut && <p class="remark">To ask about another part, select it and click the toolbar button.</p>}
      {leftOut && <Folded class="left-out" label="Left out: menus and the like" text={leftOut} />}
      {closedFrames > 0 && <p class="remark">Left out: {frames}, which the extension may not read.</p>}
    </div>
  );
}
