// The rows behind a point of the loss curve, the worst first. It asks its host for one step at a time.

import { element, offerCell, setText } from "./dom.js";

const lossText = (loss) => (loss === null ? "–" : loss.toLocaleString("en-US", { maximumSignificantDigits: 3 }));

export class StepRows {
  #step = element("input", "");
  #about = element("span", "nbf-dim");
  #table = element("div", "nbf-table");
  #cell = element("pre", "");
  #fetch;
  #steps = [];
  #handle = "";
  #asked = null;

  /** `fetch` takes a step, and promises what runs/rows.py gives. */
  constructor(fetch) {
    this.#fetch = fetch;
    Object.assign(this.#step, { type: "number", min: 1, placeholder: "step" });
    this.#step.setAttribute("aria-label", "The step whose rows are shown");
    this.#step.onchange = () => (this.#step.value ? this.pick(Number(this.#step.value)) : this.#clear());
    this.#table.tabIndex = 0;
    const controls = element("div", "nbf-controls", element("span", "nbf-title", "Rows"), this.#step, this.#about);
    this.node = element("div", "nbf-step-rows", controls, this.#table, this.#cell);
    this.#clear();
  }

  show({ metrics }, { handle, next }) {
    this.#steps = metrics.get("loss")?.x ?? [];
    this.#handle = handle;
    this.node.hidden = !this.#steps.length || metrics.has("completions/mean_length") || !metrics.has("learning_rate");
    this.node.classList.toggle("nbf-has-result", next.length > 0);
  }

  /** Shows the logged step that holds this one. */
  async pick(wanted) {
    const step = (this.#asked = this.#steps.find((logged) => logged >= wanted) ?? this.#steps.at(-1));
    setText(this.#about, "Reading…");
    const found = await this.#fetch(step).catch(() => null);
    if (step !== this.#asked) return;
    this.#clear();
    this.#step.value = step;
    if (!found?.count) return setText(this.#about, found ? "This step's rows were not kept." : "No answer came. Try again.");
    const shown = found.rows.length < found.count ? `The worst ${found.rows.length} of ` : "";
    setText(this.#about, `${shown}${found.count.toLocaleString("en-US")} rows of step ${step.toLocaleString("en-US")}, the highest loss first.`);
    this.#fill(found.rows);
  }

  #clear() {
    this.#asked = null;
    this.#table.hidden = true;
    setText(this.#cell, "");
    setText(this.#about, "Click the loss curve to see a step's rows.");
  }

  #fill(rows) {
    const columns = [["prompt", "Prompt"], ["answer", "Answer"], ["other", "Rejected or label"]].filter(([key]) => rows.some((row) => row[key]));
    const lines = rows.map((row) => {
      const place = element("td", "", `${row.file.split("/").at(-1)}:${row.line}`);
      place.title = row.file;
      const inspect = element("button", "nbf-button", "Inspect");
      inspect.title = "Colour each token by its loss, before and after training.";
      inspect.onclick = () => offerCell(`import nbfinetune\n\n${this.#handle}.inspect(${Number(row.row)})`, true, this.#cell);
      const texts = columns.map(([key]) => element("td", "nbf-text", row[key]));
      return element("tr", "", element("td", "", lossText(row.loss)), place, ...texts, element("td", "", inspect));
    });
    const head = ["Loss", "Source", ...columns.map(([, title]) => title), ""].map((text) => element("th", "", text));
    this.#table.replaceChildren(element("table", "", element("thead", "", element("tr", "", ...head)), element("tbody", "", ...lines)));
    this.#table.hidden = false;
    this.#table.scrollTop = 0;
  }
}
