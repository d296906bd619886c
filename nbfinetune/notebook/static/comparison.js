// Several runs on one chart: a comparison, or a sweep.

import { element, setText } from "./dom.js";
import { Header, canGoOn, isGoing } from "./header.js";
import { plotsOfRuns } from "./lines.js";
import { NextSteps } from "./next.js";
import { Plots } from "./plots.js";
import { standingsTable } from "./tables.js";

export class ComparisonChart {
  #table = element("div", "nbf-table nbf-standings");
  #verdict = element("p", "nbf-verdict");
  #errors = element("pre", "nbf-error");
  #next = new NextSteps();
  #header;
  #plots;
  #shownTable = "";

  constructor(plotly, act) {
    [this.#header, this.#plots] = [new Header(act), new Plots(plotly)];
    this.#table.tabIndex = 0; // it scrolls
    const below = [this.#table, this.#verdict, this.#next.node, this.#errors];
    this.node = element("section", "nbf nbf-run nbf-comparison", ...this.#header.nodes, this.#plots.node, ...below);
  }

  show(runs, status, notice) {
    const { name, state, pending, states, is_sweep: isSweep } = status;
    const names = status.cells.slice(1).map(([run]) => run);
    const count = (wanted) => states.filter((each) => each === wanted).length;
    const shares = runs.map(({ step, maxSteps }, i) => (["finished", "halved"].includes(states[i]) ? 1 : maxSteps ? step / maxSteps : 0));
    const others = ["halved", "failed"].filter(count).map((each) => `, ${count(each)} ${each}`);
    this.node.dataset.state = state;
    const top = {
      name,
      state,
      label: pending ?? state,
      progress: `${count("finished")} of ${states.length} runs finished${others.join("")}`,
      done: shares.reduce((sum, share) => sum + share, 0) / (runs.length || 1),
      canStop: isSweep && isGoing(state) && !pending,
      canResume: isSweep && !isGoing(state) && state !== "deleted" && states.some(canGoOn),
    };
    this.#header.show(top, notice);
    const table = JSON.stringify([status.cells, status.best]);
    if (table !== this.#shownTable) this.#table.replaceChildren(standingsTable(status));
    this.#shownTable = table;
    setText(this.#verdict, status.verdict);
    this.#next.show(status.next, `Next, with ${names[status.best]}:`);
    setText(this.#errors, status.errors.flatMap((error, i) => (error ? [`${names[i]}: ${error}`] : [])).join("\n"));
    this.#plots.show(plotsOfRuns(runs, names));
  }

  dispose() {
    this.#plots.dispose();
    this.node.remove();
  }
}
