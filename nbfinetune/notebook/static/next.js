// The buttons that lead on from a run's result: see next_steps.py.

import { element, offerCell, setText } from "./dom.js";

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
      button.onclick = () => offerCell(cell, ready, this.#cell);
      return button;
    });
    this.#buttons.replaceChildren(...buttons);
    setText(this.#cell, "");
    this.node.hidden = !steps.length;
  }
}
