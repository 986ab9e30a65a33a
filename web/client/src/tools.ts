import type { Confirm, ToolStatus } from "./protocol.js";

/** A call that the server runs. `allow` is this client's answer, while the server has not yet acted on one. */
export type ToolRun = ToolStatus & { allow?: boolean };

/** The latest status of each call of the running turn. A change makes a new list. */
export class ToolRuns {
  all: readonly ToolRun[] = [];

  /** The answers that the server may not have. */
  get answers(): Confirm[] {
    return this.all.flatMap(({ turn, call, allow }) =>
      allow === undefined ? [] : { type: "confirm", turn, call, allow },
    );
  }

  note(status: ToolStatus): void {
    this.#put(this.#run(status));
  }

  /** Take a snapshot's statuses in place of all others. */
  replace(statuses: ToolStatus[]): void {
    this.all = statuses.map((status) => this.#run(status));
  }

  /** False unless the call waits for an answer. Only the first answer counts, as on the server. */
  answer(call: string, allow: boolean): boolean {
    const run = this.all.find((each) => each.call === call);
    if (run?.status !== "confirm" || run.allow !== undefined) return false;
    this.#put({ ...run, allow });
    return true;
  }

  #run({ turn, call, name, arguments: text, status }: ToolStatus): ToolRun {
    const allow = this.all.find((each) => each.turn === turn && each.call === call)?.allow;
    return { turn, call, name, arguments: text, status, ...(status === "confirm" && allow !== undefined && { allow }) };
  }

  #put(run: ToolRun): void {
    const index = this.all.findIndex(({ call }) => call === run.call);
    this.all = index < 0 ? [...this.all, run] : this.all.with(index, run);
  }
}
