// The plots. Their text and grid take their colours from chart.css, so a change of theme needs no redraw.

import { element, setText } from "./dom.js";

const COLOURS = ["#3b82f6", "#f97316", "#10b981", "#a855f7", "#ef4444", "#06b6d4", "#ca8a04", "#ec4899"];
const [BLUE, ORANGE, GREEN] = COLOURS;
const digits = (n) => (value) => value.toLocaleString("en-US", { maximumSignificantDigits: n });
const percent = (value) => `${Math.round(value)}%`;
const gib = (value) => `${value.toFixed(1)} GiB`;
const rate = (value) => `${value.toFixed(1)} MiB/s`;

// Keyed by series. `gpu_memory` stands for `gpu_memory/0/GPU 0`, `gpu_memory/1/GPU 1` and so on.
const PLOTS = [
  {
    title: "Loss",
    wide: true,
    lines: {
      loss: { name: "train", colour: "#3b82f666", width: 1 },
      smoothed: { name: "smoothed", colour: BLUE, width: 2 },
      eval_loss: { name: "eval", colour: ORANGE, width: 2, markers: true },
    },
    format: digits(4),
  },
  {
    title: "Eval scores",
    wide: true,
    lines: {
      eval_accuracy: { name: "accuracy", colour: GREEN, width: 2, markers: true },
      eval_macro_f1: { name: "macro F1", colour: ORANGE, width: 2, markers: true },
    },
    format: digits(3),
  },
  { title: "Learning rate", lines: { learning_rate: {} }, format: (value) => value.toExponential(1), ticks: ".1~e" },
  { title: "Gradient norm", lines: { grad_norm: {} }, format: digits(3) },
  { title: "Tokens/s", lines: { tokens_per_second: {} }, format: digits(3), ticks: "~s" },
  { title: "GPU memory", lines: { gpu_memory: {} }, format: gib, byTime: true, worst: Math.max },
  { title: "GPU utilisation", lines: { gpu_utilization: {} }, format: percent, byTime: true, worst: Math.min },
  { title: "RAM", lines: { memory: { colour: GREEN } }, format: gib, byTime: true, worst: Math.max },
  { title: "CPU", lines: { cpu: { colour: GREEN } }, format: percent, byTime: true, worst: Math.max },
  { title: "Disk", lines: { disk: {} }, format: rate, byTime: true, worst: Math.max },
  { title: "Network", lines: { network: {} }, format: rate, byTime: true, worst: Math.max },
];
const CONFIG = { displayModeBar: false, doubleClick: "autosize", showTips: false };

class Plot {
  #spec;
  #plotly;
  #values = element("span", "nbf-values");
  #canvas = element("div", "nbf-canvas");
  #zoom = null;
  #curves = null;
  #drawn = [];

  constructor(spec, plotly) {
    [this.#spec, this.#plotly] = [spec, plotly];
    const caption = element("figcaption", "", element("span", "nbf-title", spec.title), this.#values);
    this.node = element("figure", spec.wide ? "nbf-plot nbf-wide" : "nbf-plot", caption, this.#canvas);
    this.node.setAttribute("aria-label", spec.title);
  }

  #lines(curves) {
    return Object.entries(this.#spec.lines).flatMap(([wanted, style]) =>
      [...curves.series].flatMap(([key, series]) => {
        const [name, number, label] = key.split("/");
        const own = label ? { name: label, colour: COLOURS[number % COLOURS.length] } : style;
        return name === wanted ? [{ name: "", colour: BLUE, width: 1.5, ...own, series }] : [];
      }),
    );
  }

  /** Before any plot draws: one that appears changes the width of the others. */
  place(curves) {
    this.#curves = curves;
    this.node.hidden = !this.#lines(curves).length;
  }

  draw() {
    const lines = this.#lines(this.#curves);
    const size = { width: this.#canvas.clientWidth, height: this.#canvas.clientHeight };
    const state = [size.width, this.#zoom, ...lines.flatMap(({ series }) => [series, series.x.length])];
    if (!size.width || state.every((part, i) => part === this.#drawn[i])) return;
    const first = !this.#drawn.length;
    this.#drawn = state;
    this.#caption(lines);
    this.#plotly.react(this.#canvas, lines.map((line) => this.#trace(line)), this.#layout(size), CONFIG);
    if (first) this.#canvas.on("plotly_relayout", (change) => this.#zoomed(change));
  }

  #caption(lines) {
    const latest = lines.map(({ series }) => series.y.at(-1));
    const show = (value) => (value === null ? "NaN" : this.#spec.format(value));
    if (!this.#spec.wide) {
      // Of several GPUs, the one that matters: the fullest, or the idlest.
      this.#values.title = lines.map(({ name }, i) => `${name} ${show(latest[i])}`).join("\n");
      return setText(this.#values, show(latest.length > 1 ? this.#spec.worst(...latest) : latest[0]));
    }
    const keys = lines.map(({ name, colour }, i) => {
      const key = element("span", "nbf-key", `${name} `, element("b", "", show(latest[i])));
      key.style.setProperty("--nbf-key", colour);
      return key;
    });
    this.#values.replaceChildren(...keys);
  }

  #trace({ name, colour, width, markers, series }) {
    const dots = series.x.length === 1 || (markers && series.x.length <= 60);
    return {
      ...series.points(this.#zoom),
      name,
      mode: dots ? "lines+markers" : "lines",
      line: { color: colour, width },
      marker: { size: 6 },
      hovertemplate: `${name} %{y:.4~g}<extra></extra>`,
    };
  }

  #layout(size) {
    const { wide, byTime, ticks } = this.#spec;
    const axis = { zeroline: false, automargin: true, exponentformat: "e", ticklabelstandoff: 4 };
    const last = this.#curves.step;
    const x = byTime
      ? { ticksuffix: " min", showticksuffix: "last", hoverformat: ".1f" }
      : { tickformat: last < 10000 ? "d" : "~s", hoverformat: ",d", dtick: last < (wide ? 10 : 4) ? 1 : null };
    const y = wide ? { nticks: 7, rangemode: "nonnegative" } : { nticks: 4, rangemode: "tozero" };
    return {
      ...size,
      margin: { l: 40, r: 10, t: 8, b: 24 },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { family: getComputedStyle(this.node).fontFamily, size: 11 },
      showlegend: false,
      hovermode: "x",
      uirevision: true, // new points leave the zoom as it is
      xaxis: { ...axis, ...x, showgrid: false, tickangle: 0, nticks: Math.min(Math.max(size.width / 70, 4), 10) | 0 },
      yaxis: { ...axis, ...y, tickformat: ticks, labelalias: { "0e+0": "0" } },
    };
  }

  #zoomed(change) {
    if (change["xaxis.autorange"]) this.#zoom = null;
    else if ("xaxis.range[0]" in change) this.#zoom = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    this.draw();
  }

  dispose() {
    this.#plotly.purge(this.#canvas);
  }
}

export function createPlots(plotly) {
  return PLOTS.map((spec) => new Plot(spec, plotly));
}

/** A table and not a heatmap: plotly.js reads labels as markup. */
export function confusionTable({ labels, counts }) {
  const heading = (label) => element("th", "", String(label));
  const rows = counts.map((row, i) => {
    const total = row.reduce((sum, count) => sum + count, 0) || 1;
    const cells = row.map((count, j) => {
      const cell = element("td", "", String(count));
      const colour = i === j ? BLUE : ORANGE;
      cell.style.background = `color-mix(in srgb, ${colour} ${(60 * count) / total}%, transparent)`;
      return cell;
    });
    return element("tr", "", heading(labels[i]), ...cells);
  });
  return element("table", "", element("tr", "", ...["true ↓  predicted →", ...labels].map(heading)), ...rows);
}
