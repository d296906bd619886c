// The plots. Their text and grid take their colours from chart.css, so a change of theme needs no redraw.

import { element, setText } from "./dom.js";

const CONFIG = { displayModeBar: false, doubleClick: "autosize", showTips: false };
const NEAR_PIXELS = 4;

// plotly.js reads a line's name as markup, and `%{` in it as a variable.
const asText = (name) => name.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

class Plot {
  #spec;
  #plotly;
  #pick;
  #values = element("span", "nbf-values");
  #canvas = element("div", "nbf-canvas");
  #zoom = null;
  #drawn = [];

  constructor(title, plotly, pick) {
    [this.#plotly, this.#pick] = [plotly, pick];
    const caption = element("figcaption", "", element("span", "nbf-title", title), this.#values);
    this.node = element("figure", "nbf-plot", caption, this.#canvas);
    this.node.setAttribute("aria-label", title);
  }

  /** Before any plot draws: one that appears changes the width of the others. */
  place(spec) {
    this.#spec = spec;
    this.node.className = `nbf-plot nbf-${spec.size}`;
  }

  draw() {
    const { lines } = this.#spec;
    const size = { width: this.#canvas.clientWidth, height: this.#canvas.clientHeight };
    const state = [size.width, this.#zoom, this.#spec.peak, ...lines.flatMap(({ series }) => [series, series.x.length])];
    if (!size.width || state.every((part, i) => part === this.#drawn[i])) return;
    const first = !this.#drawn.length;
    this.#drawn = state;
    this.#caption(lines);
    this.#plotly.react(this.#canvas, lines.map((line) => this.#trace(line)), this.#layout(size), CONFIG);
    if (!first) return;
    this.#canvas.on("plotly_relayout", (change) => this.#zoomed(change));
    this.#canvas.on("plotly_click", ({ event, points }) => this.#spec.picks && this.#clicked(event, points[0]));
  }

  /** In a long run one pixel holds many steps, so the nearest point in both directions is the one meant. */
  #clicked({ clientX, clientY }, { xaxis, yaxis }) {
    const { left, top } = this.#canvas.querySelector(".nsewdrag").getBoundingClientRect();
    const { x, y } = this.#spec.picks.points(this.#zoom);
    const across = x.map((step) => xaxis.d2p(step) - (clientX - left));
    const reach = Math.min(...across.map(Math.abs)) + NEAR_PIXELS;
    const distances = across.map((dx, i) => (Math.abs(dx) > reach ? Infinity : Math.hypot(dx, yaxis.d2p(y[i] ?? 0) - (clientY - top))));
    this.#pick(x[distances.indexOf(Math.min(...distances))]);
  }

  #caption(lines) {
    const { peak, format } = this.#spec;
    const latest = lines.map(({ series }) => (peak ? Math.max(...series.points().y) : series.y.at(-1)));
    const show = (value) => (value === null ? "NaN" : `${peak ? "peak " : ""}${format(value)}`);
    if (this.#spec.overlay) return; // the table below is its legend
    if (this.#spec.size === "small") {
      // Of several GPUs, the one that matters: the fullest, or the idlest.
      this.#values.title = lines.map(({ name }, i) => `${name} ${show(latest[i])}`).join("\n");
      return setText(this.#values, show(this.#spec.worst && latest.length > 1 ? this.#spec.worst(...latest) : latest[0]));
    }
    const keys = lines.map(({ name, colour }, i) => {
      const key = element("span", "nbf-key", `${name} `, element("b", "", show(latest[i])));
      key.style.setProperty("--nbf-key", colour);
      return key;
    });
    this.#values.replaceChildren(...keys);
  }

  #trace({ name, colour, width = 1.5, dash, markers, series }) {
    const dots = series.x.length === 1 || (markers && series.x.length <= 60);
    return {
      ...series.points(this.#zoom),
      name,
      mode: dots ? "lines+markers" : "lines",
      line: { color: colour, width, dash },
      marker: { size: 6 },
      hovertemplate: `${asText(name)} %{y:.4~g}<extra></extra>`,
    };
  }

  #layout(size) {
    const { byTime, ticks, unit, lines, fraction } = this.#spec;
    const wide = this.#spec.size !== "small";
    const axis = { zeroline: false, automargin: true, exponentformat: "e", ticklabelstandoff: 4 };
    const last = Math.max(...lines.map(({ series }) => series.x.at(-1)));
    const x = byTime
      ? { ticksuffix: " min", showticksuffix: "last", hoverformat: ".1f" }
      : { tickformat: last < 10000 ? "d" : "~s", hoverformat: ",d", dtick: last < (wide ? 10 : 4) ? 1 : null };
    const y = wide ? { nticks: 7 } : { nticks: 4, rangemode: "tozero" };
    if (fraction) y.range = [-0.05, 1.05];
    const nticks = Math.min(Math.max(size.width / 70, byTime ? 3 : 4), 10) | 0; // a time's last tick is wide
    return {
      ...size,
      margin: { l: 40, r: 10, t: 8, b: 24 },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { family: getComputedStyle(this.node).fontFamily, size: 11 },
      showlegend: false,
      hovermode: "x",
      uirevision: true, // new points leave the zoom as it is
      xaxis: { ...axis, ...x, showgrid: false, tickangle: 0, nticks },
      yaxis: { ...axis, ...y, tickformat: ticks, ticksuffix: unit, showticksuffix: "last", labelalias: { "0e+0": "0" } },
    };
  }

  #zoomed(change) {
    if (change["xaxis.autorange"]) this.#zoom = null;
    else if ("xaxis.range[0]" in change) this.#zoom = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    this.draw();
  }

  dispose() {
    this.#plotly.purge(this.#canvas);
    this.node.remove();
  }
}

/** The plots of one view. Each is made when it first has a line. */
export class Plots {
  node = element("div", "nbf-plots");
  #plots = new Map();
  #plotly;
  #pick;
  #belowFirst;
  #observers;
  #inSight = true;
  #frame = null;

  /** `pick` takes the step that is clicked on the first plot. The node `belowFirst` is shown under that. */
  constructor(plotly, pick, belowFirst) {
    [this.#plotly, this.#pick, this.#belowFirst] = [plotly, pick, belowFirst];
    this.#observers = [
      new ResizeObserver(() => this.#drawSoon()),
      new IntersectionObserver((entries) => {
        this.#inSight = entries.at(-1).isIntersecting;
        this.#drawSoon();
      }),
    ];
    for (const observer of this.#observers) observer.observe(this.node);
  }

  /** `specs` come from lines.js. */
  show(specs) {
    const old = this.#plots;
    this.#plots = new Map(specs.map(({ id, title }) => [id, old.get(id) ?? new Plot(title, this.#plotly, this.#pick)]));
    for (const spec of specs) this.#plots.get(spec.id).place(spec);
    for (const [id, plot] of old) if (!this.#plots.has(id)) plot.dispose();
    const nodes = [...this.#plots.values()].map((plot) => plot.node);
    if (this.#belowFirst) nodes.splice(1, 0, this.#belowFirst);
    if (nodes.some((node, i) => this.node.children[i] !== node)) this.node.replaceChildren(...nodes);
    this.#drawSoon();
  }

  // Drawing is the costly part, and the browser may share its cores with the run.
  #drawSoon() {
    if (!this.#inSight) return;
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      for (const plot of this.#plots.values()) plot.draw();
    });
  }

  dispose() {
    cancelAnimationFrame(this.#frame);
    for (const observer of this.#observers) observer.disconnect();
    for (const plot of this.#plots.values()) plot.dispose();
  }
}
