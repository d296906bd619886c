// The buttons that lead on from a run's result: see next_steps.py.

import { element, page, setText } from "./dom.js";

export class NextSteps {
  #title = element("span", "nbf-dim");
  #buttons = element("span", "");
  #cell = element("pre", "");
  #shown = "";
  node = element("div", "nbf-next", this.#title, this.#buttons, this.#cell);

  show(steps, title = "Next:") {
    setText(this.#title, title);
    if (this.#shown === (this.#shown = JSON.stringify(steps))) return;
    const buttons = steps.map(({ label, about, cell, ready }) => {
      const button = element("button", "nbf-button", label);
      button.title = about;
      // Only our labextension can write into a notebook.
      button.onclick = () => (page.lab ? page.lab.insertCell(cell, ready) : setText(this.#cell, `# Run this in a cell:\n${cell}`));
      return button;
    });
    this.#buttons.replaceChildren(...buttons);
    setText(this.#cell, "");
    this.node.hidden = !steps.length;
  }
}
