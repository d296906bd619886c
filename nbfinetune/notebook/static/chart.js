// One run: its status, progress, plots, samples and notes.

import { element, setText } from "./dom.js";
import { Header, canGoOn, isGoing } from "./header.js";
import { plotsOfRun } from "./lines.js";
import { NextSteps } from "./next.js";
import { Plots } from "./plots.js";
import { Rollouts } from "./rollouts.js";
import { StepRows } from "./rows.js";
import { Samples, confusionTable } from "./tables.js";

function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return minutes < 90 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function progressText(curves, running) {
  const step = `step ${curves.step.toLocaleString("en-US")}`;
  if (!curves.maxSteps) return curves.step ? step : "";
  const steps = `${step} of ${curves.maxSteps.toLocaleString("en-US")}`;
  return running && curves.secondsLeft ? `${steps} · about ${duration(curves.secondsLeft)} left` : steps;
}

export class RunChart {
  #symptoms = element("div", "nbf-symptoms");
  #error = element("pre", "nbf-error");
  #traceback = element("pre", "");
  #details = element("details", "", element("summary", "", "Traceback"), this.#traceback);
  #confusion = element("div", "nbf-confusion");
  #samples = new Samples();
  #notes = element("div", "nbf-notes");
  #next = new NextSteps();
  #header;
  #plots;
  #rollouts;
  #rows;
  #shownConfusion = null;

  constructor(plotly, act, ask) {
    [this.#rollouts, this.#rows] = [new Rollouts((step) => ask("rollouts", step)), new StepRows((step) => ask("rows", step))];
    const pick = (step) => (this.#rows.node.hidden ? this.#rollouts : this.#rows).pick(step);
    [this.#header, this.#plots] = [new Header(act), new Plots(plotly, pick, this.#rows.node)];
    this.#symptoms.setAttribute("aria-live", "polite");
    const above = [...this.#header.nodes, this.#next.node, this.#symptoms, this.#error, this.#details];
    const below = [this.#confusion, this.#rollouts.node, this.#samples.node, this.#notes];
    this.node = element("section", "nbf nbf-run", ...above, this.#plots.node, ...below);
  }

  show([curves], { name, state, pending, error, traceback, detail, symptoms, next, handle }, notice) {
    const running = state === "running";
    const waiting = state === "queued" && curves.phase?.startsWith("waiting") && curves.phase;
    this.node.dataset.state = state;
    const top = {
      name,
      state,
      label: pending ?? (running ? (curves.phase ?? "starting") : state),
      progress: [progressText(curves, running && !pending), detail || waiting].filter(Boolean).join(" · "),
      done: curves.maxSteps ? curves.step / curves.maxSteps : Number(state === "finished"),
      canStop: isGoing(state) && !pending,
      canResume: canGoOn(state) && !pending,
    };
    this.#header.show(top, notice);
    this.#next.show(next);
    setText(this.#error, error ?? "");
    setText(this.#traceback, traceback ?? "");
    this.#details.hidden = !traceback;
    if (this.#symptoms.textContent !== symptoms.join("")) {
      this.#symptoms.replaceChildren(...symptoms.map((text) => element("p", "nbf-notice", text)));
    }
    for (const { level, text } of curves.notes.slice(this.#notes.children.length)) {
      const note = element("p", ["warning", "error"].includes(level) ? `nbf-${level}` : "", text);
      note.classList.toggle("nbf-lines", text.includes("\n")); // such as a hung rank's stack
      this.#notes.append(note);
    }
    if (curves.confusion !== this.#shownConfusion) {
      this.#shownConfusion = curves.confusion;
      this.#confusion.replaceChildren(curves.confusion ? confusionTable(curves.confusion) : "");
    }
    this.#rollouts.show(curves);
    this.#rows.show(curves, { handle, next });
    this.#samples.show(curves.samples);
    this.#plots.show(plotsOfRun(curves, isGoing(state)));
  }

  dispose() {
    this.#plots.dispose();
    this.node.remove();
  }
}
