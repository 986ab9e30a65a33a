export interface FormulaProps {
  tex: string;
  /** As it was written, with its delimiters. */
  source: string;
  isDisplay: boolean;
}

export function Untypeset({ source }: FormulaProps) {
  return (
    <span class="untypeset" dir="ltr">
      {source}
    </span>
  );
}
