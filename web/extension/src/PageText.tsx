import { Folded } from "../../ui/Folded";
import type { About } from "./port";

const count = (value: number) => value.toLocaleString("en");

/** What the model gets of the tab. */
export function PageText({ about: { kind, text, length } }: { about: About }) {
  if (kind === "nothing") return null;
  const label =
    text.length < length
      ? `This text is long, so the model sees only its beginning: ${count(text.length)} of ${count(length)} characters`
      : `Read ${count(length)} characters of ${kind === "page" ? "this page" : "your selection"}`;
  return <Folded class="page-text" label={label} text={text} />;
}
