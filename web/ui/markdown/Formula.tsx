import { lazy, Suspense } from "preact/compat";
import { type FormulaProps, Untypeset } from "./Untypeset";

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
