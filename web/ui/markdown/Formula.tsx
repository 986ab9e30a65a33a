import { lazy, Suspense } from "preact/compat";

export interface FormulaProps {
  tex: string;
  /** As it was written, with its delimiters. */
  source: string;
  isDisplay: boolean;
}

export function Untypeset({ source }: FormulaProps) {
  return <span class="untypeset">{source}</span>;
}

const Typeset = lazy(() => import("./Typeset").catch(() => ({ default: Untypeset })));

/** Shows its source until KaTeX has loaded, which is only once a reply needs it. */
export function Formula(props: FormulaProps) {
  if (!props.tex) return <Untypeset {...props} />;
  return (
    <Suspense fallback={<Untypeset {...props} />}>
      <Typeset {...props} />
    </Suspense>
  );
}
