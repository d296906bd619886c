// The chart module: one run's status, progress, plots and notes. It knows nothing of where they come from.
//
//   const curves = new Curves();
//   const chart = new RunChart(parent, Plotly, { onStop });
//   curves.take(eventsAfterTheCursor);
//   chart.show(curves, { name, state, error, traceback, detail });
//   chart.dispose();

import { element, setText } from "./dom.js";
import { confusionTable, createPlots } from "./plots.js";

export { Curves } from "./curves.js";

function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return minutes < 90 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function progressText(curves, running) {
  if (!curves.maxSteps) return "";
  const steps = `step ${curves.step.toLocaleString("en-US")} of ${curves.maxSteps.toLocaleString("en-US")}`;
  return running && curves.secondsLeft ? `${steps} · about ${duration(curves.secondsLeft)} left` : steps;
}

export class RunChart {
  #name = element("span", "nbf-name");
  #state = element("span", "nbf-state");
  #progress = element("span", "nbf-progress");
  #stop = element("button", "nbf-stop", "Stop");
  #bar = element("div", "nbf-bar", element("div", ""));
  #notice = element("p", "nbf-warning");
  #error = element("pre", "nbf-error");
  #traceback = element("pre", "");
  #details = element("details", "", element("summary", "", "Traceback"), this.#traceback);
  #confusion = element("div", "nbf-confusion");
  #notes = element("div", "nbf-notes");
  #plots;
  #observers;
  #canStop;
  #inSight = true;
  #frame = null;
  #shownConfusion = null;

  /** Without `onStop` there is no Stop button. */
  constructor(parent, plotly, { onStop } = {}) {
    this.#plots = createPlots(plotly);
    this.#canStop = Boolean(onStop);
    this.#stop.title = "Save a checkpoint and stop. The run can be resumed.";
    this.#stop.onclick = () => {
      this.#stop.disabled = true;
      onStop();
    };
    this.#state.setAttribute("role", "status");
    this.#bar.setAttribute("role", "progressbar");
    this.#bar.setAttribute("aria-label", "Training steps");
    this.node = element(
      "section",
      "nbf nbf-run",
      element("header", "", this.#name, this.#state, this.#progress, this.#stop),
      this.#bar,
      this.#notice,
      this.#error,
      this.#details,
      element("div", "nbf-plots", ...this.#plots.map((plot) => plot.node)),
      this.#confusion,
      this.#notes,
    );
    parent.append(this.node);
    this.#observers = [
      new ResizeObserver(() => this.#drawSoon()),
      new IntersectionObserver((entries) => {
        this.#inSight = entries.at(-1).isIntersecting;
        this.#drawSoon();
      }),
    ];
    for (const observer of this.#observers) observer.observe(this.node);
  }

  /** `notice` is the host's own warning, such as a lost connection. */
  show(curves, { name, state, error, traceback, detail }, notice = "") {
    const running = state === "running";
    this.node.dataset.state = state;
    setText(this.#name, name);
    setText(this.#state, running ? (curves.phase ?? "starting") : state);
    setText(this.#progress, [progressText(curves, running), detail].filter(Boolean).join(" · "));
    setText(this.#notice, notice);
    setText(this.#error, error ?? "");
    setText(this.#traceback, traceback ?? "");
    this.#details.hidden = !traceback;
    this.#stop.hidden = !this.#canStop || !(running || state === "queued");
    if (this.#stop.hidden) this.#stop.disabled = false;

    const done = curves.maxSteps ? (100 * curves.step) / curves.maxSteps : 0;
    this.#bar.classList.toggle("nbf-waiting", running && !done);
    this.#bar.firstChild.style.width = `${done}%`;
    this.#bar.setAttribute("aria-valuenow", Math.round(done));

    for (const { level, text } of curves.notes.slice(this.#notes.children.length)) {
      this.#notes.append(element("p", level === "warning" ? "nbf-warning" : "", text));
    }
    if (curves.confusion !== this.#shownConfusion) {
      this.#shownConfusion = curves.confusion;
      this.#confusion.replaceChildren(curves.confusion ? confusionTable(curves.confusion) : "");
    }
    for (const plot of this.#plots) plot.place(curves);
    this.#drawSoon();
  }

  // Drawing is the costly part, and the browser may share its cores with the run.
  #drawSoon() {
    if (!this.#inSight || !this.node.dataset.state) return;
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      for (const plot of this.#plots) plot.draw();
    });
  }

  dispose() {
    cancelAnimationFrame(this.#frame);
    for (const observer of this.#observers) observer.disconnect();
    for (const plot of this.#plots) plot.dispose();
    this.node.remove();
  }
}
