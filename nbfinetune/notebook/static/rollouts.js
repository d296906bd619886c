// The browser of a GRPO run's completions. It asks its host for one step at a time.

import { element, pictures, setText } from "./dom.js";

const score = (value) => (value === null ? "unscored" : value.toLocaleString("en-US", { maximumSignificantDigits: 4 }));

export class Rollouts {
  #slider = element("input", "");
  #label = element("span", "nbf-dim");
  #choice = element("select", "");
  #prompt = element("pre", "nbf-asked");
  #table = element("div", "nbf-table");
  #fetch;
  #groups = [];
  #following = true;
  #asked = null;
  #waiting = false;

  /** `fetch` takes a step, and promises its groups. */
  constructor(fetch) {
    this.#fetch = fetch;
    Object.assign(this.#slider, { type: "range", min: 1, max: 1, value: 1 });
    this.#slider.setAttribute("aria-label", "The step whose completions are shown");
    this.#slider.oninput = () => {
      this.#following = this.#slider.value === this.#slider.max;
      this.#load();
    };
    this.#choice.setAttribute("aria-label", "The prompt whose completions are shown");
    this.#choice.onfocus = () => (this.#following = false); // or the list would change under the pointer
    this.#choice.onchange = () => this.#fill();
    this.#table.tabIndex = 0;
    const title = element("span", "nbf-title", "Rollouts");
    const controls = element("div", "nbf-controls", title, this.#slider, this.#label, this.#choice);
    this.node = element("div", "nbf-rollouts", controls, this.#prompt, this.#table);
    this.node.hidden = true;
  }

  show({ metrics, step }) {
    if (!metrics.has("completions/mean_length") || !step) return;
    this.#slider.max = step;
    if (this.#following) this.#slider.value = step;
    this.#load();
  }

  pick(step) {
    this.#slider.value = step;
    this.#slider.oninput();
  }

  async #load() {
    const step = Number(this.#slider.value);
    if (this.#waiting || step === this.#asked) return;
    [this.#waiting, this.#asked] = [true, step];
    const groups = await this.#fetch(step).catch(() => null);
    this.#waiting = false;
    if (!groups) return void (this.#asked = null); // the next news asks again
    if (groups.length) {
      const chosen = Math.min(Math.max(this.#choice.selectedIndex, 0), groups.length - 1);
      this.#groups = groups;
      this.#choice.replaceChildren(...groups.map(({ prompt }, i) => new Option(`${i + 1}. ${prompt.slice(0, 80)}`)));
      this.#choice.selectedIndex = chosen;
      setText(this.#label, `step ${step.toLocaleString("en-US")}`);
      this.node.hidden = false;
      this.#fill();
    }
    this.#load();
  }

  #fill() {
    const { prompt, images, completions } = this.#groups[this.#choice.selectedIndex];
    const names = Object.keys(completions[0].rewards);
    const parts = names.length > 1 ? names : [];
    const row = (tag, texts) => element("tr", "", ...texts.map((text) => element(tag, "", text)));
    const rows = completions.map(({ reward, rewards, tokens, truncated, completion }) => {
      const scores = names.length ? [score(reward), ...parts.map((name) => (rewards[name] === null ? "–" : score(rewards[name])))] : [];
      return row("td", [...scores, `${tokens}${truncated ? ", cut off" : ""}`, completion]);
    });
    const head = row("th", [...(names.length ? ["Reward"] : []), ...parts, "Tokens", "Completion"]);
    this.#prompt.replaceChildren(...pictures(images), prompt);
    this.#table.replaceChildren(element("table", "", element("thead", "", head), element("tbody", "", ...rows)));
  }
}
