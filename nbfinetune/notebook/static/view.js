// The chart module, as a host uses it. It knows nothing of where the messages (feed.py) come from.
//
//   const news = new News();
//   news.take(message);
//   const view = new View(parent, plotly, (action) => ..., async (what, step) => ...);
//   view.show(news);
//   view.dispose();

import { RunChart } from "./chart.js";
import { ComparisonChart } from "./comparison.js";
import { Curves } from "./curves.js";
import { keepKeys } from "./dom.js";

/** What the messages about a run, or about several, add up to. */
export class News {
  runs = null;
  status = null;
  /** Whether they hold every step, and not a sketch of a long run. */
  whole = false;

  take(message) {
    if (message.removed) {
      this.status &&= { ...this.status, state: "deleted", pending: null, detail: null, next: [], verdict: "", best: null };
      return;
    }
    const events = message.runs ?? [message.events];
    if (message.from_start) [this.runs, this.whole] = [events.map(() => new Curves()), !message.sketch];
    if (!this.runs) return;
    events.forEach((own, i) => this.runs[i].take(own));
    this.status = message.status;
  }
}

export class View {
  #chart = null;
  #make;

  /** `act` is called with "stop" or "resume". `ask` takes "rows" or "rollouts" and a step, and promises those. */
  constructor(parent, plotly, act, ask) {
    this.#make = (Chart) => {
      const chart = new Chart(plotly, act, ask);
      parent.append(keepKeys(chart.node));
      return chart;
    };
  }

  /** `notice` is the host's own news, such as a lost connection. */
  show({ runs, status }, notice = "") {
    this.#chart ??= this.#make(status.cells ? ComparisonChart : RunChart);
    this.#chart.show(runs, status, notice);
  }

  dispose() {
    this.#chart?.dispose();
  }
}
