// The tables under the plots.

import { element, pictures, setText } from "./dom.js";
import { BLUE, ORANGE, styleOfRun } from "./lines.js";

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

/** The runs of a comparison. Its first column is the plots' legend. */
export function standingsTable({ cells: [headings, ...lines], settings, best }) {
  const cell = (tag, text, column) => {
    const node = element(tag, column >= 3 + settings ? "nbf-score" : "", text);
    node.title = text;
    return node;
  };
  // A long key may break after its section.
  const head = headings.map((text, column) => {
    const node = cell("th", text, column);
    node.replaceChildren(...text.split(/(?<=\.)/).flatMap((part) => [part, element("wbr", "")]));
    return node;
  });
  const rows = lines.map(([name, ...rest], number) => {
    const { colour, dash } = styleOfRun(number);
    const key = element("th", dash === "solid" ? "nbf-key" : "nbf-key nbf-dashed", name);
    key.style.setProperty("--nbf-key", colour);
    return element("tr", number === best ? "nbf-best" : "", key, ...rest.map((text, i) => cell("td", text, i + 1)));
  });
  return element("table", "", element("thead", "", element("tr", "", ...head)), element("tbody", "", ...rows));
}

/** The answers to `samples:`, before training and at a step that a slider chooses. */
export class Samples {
  #slider = element("input", "");
  #step = element("th", "");
  #body = element("tbody", "");
  #samples = null;

  constructor() {
    Object.assign(this.#slider, { type: "range", min: 0, max: 0, value: 0, oninput: () => this.#fill() });
    this.#slider.setAttribute("aria-label", "The step whose answers are shown");
    const head = element("tr", "", element("th", "", "Prompt"), element("th", "", "Before training"), this.#step);
    const table = element("div", "nbf-table", element("table", "", element("thead", "", head), this.#body));
    table.tabIndex = 0;
    const title = element("label", "", element("span", "nbf-title", "Samples"), this.#slider);
    this.node = element("div", "nbf-samples", title, table);
  }

  show(samples) {
    if (samples === this.#samples) return;
    this.#samples = samples;
    const following = this.#slider.value === this.#slider.max;
    this.#slider.max = Math.max(this.#tuned.length - 1, 0);
    if (following) this.#slider.value = this.#slider.max;
    this.#slider.hidden = this.#tuned.length < 2;
    this.node.hidden = !samples.length;
    if (samples.length) this.#fill();
  }

  get #tuned() {
    return this.#samples.filter(({ step }) => step > 0);
  }

  #fill() {
    const before = this.#samples.find(({ step }) => step === 0);
    const tuned = this.#tuned[this.#slider.value];
    setText(this.#step, tuned ? `At step ${tuned.step.toLocaleString("en-US")}` : "Not trained yet");
    const rows = (before ?? tuned).answers.map(({ prompt, images }, i) => {
      const texts = [before?.answers[i].answer, tuned?.answers[i].answer];
      return element("tr", "", element("td", "", ...pictures(images), prompt), ...texts.map((text) => element("td", "", text ?? "")));
    });
    this.#body.replaceChildren(...rows);
  }
}
