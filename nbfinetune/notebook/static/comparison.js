// Several runs on one chart: a comparison, or a sweep.

import { element, setText } from "./dom.js";
import { Header, canGoOn, isGoing } from "./header.js";
import { plotsOfRuns } from "./lines.js";
import { Plots } from "./plots.js";
import { standingsTable } from "./tables.js";

export class ComparisonChart {
  #table = element("div", "nbf-table nbf-standings");
  #verdict = element("p", "nbf-verdict");
  #errors = element("pre", "nbf-error");
  #header;
  #plots;
  #shownTable = "";

  constructor(plotly, act) {
    [this.#header, this.#plots] = [new Header(act), new Plots(plotly)];
    this.#table.tabIndex = 0; // it scrolls
    const below = [this.#table, this.#verdict, this.#errors];
    this.node = element("section", "nbf nbf-run nbf-comparison", ...this.#header.nodes, this.#plots.node, ...below);
  }

  show(runs, status, notice) {
    const { name, state, states, is_sweep: isSweep } = status;
    const names = status.cells.slice(1).map(([run]) => run);
    const count = (wanted) => states.filter((each) => each === wanted).length;
    const shares = runs.map(({ step, maxSteps }, i) => (states[i] === "finished" ? 1 : maxSteps ? step / maxSteps : 0));
    this.node.dataset.state = state;
    const top = {
      name,
      state,
      label: state,
      progress: `${count("finished")} of ${states.length} runs finished${count("failed") ? `, ${count("failed")} failed` : ""}`,
      done: shares.reduce((sum, share) => sum + share, 0) / (runs.length || 1),
      canStop: isSweep && isGoing(state),
      canResume: isSweep && !isGoing(state) && states.some(canGoOn),
    };
    this.#header.show(top, notice);
    const table = JSON.stringify([status.cells, status.best]);
    if (table !== this.#shownTable) this.#table.replaceChildren(standingsTable(status));
    this.#shownTable = table;
    setText(this.#verdict, status.verdict);
    setText(this.#errors, status.errors.flatMap((error, i) => (error ? [`${names[i]}: ${error}`] : [])).join("\n"));
    this.#plots.show(plotsOfRuns(runs, names));
  }

  dispose() {
    this.#plots.dispose();
    this.node.remove();
  }
}
