// The top of a view: its name, state and progress, and the buttons that stop and resume.

import { element, setText } from "./dom.js";

export class Header {
  #name = element("span", "nbf-name");
  #state = element("span", "nbf-state");
  #progress = element("span", "nbf-progress");
  #stop = element("button", "nbf-button nbf-stop", "Stop");
  #resume = element("button", "nbf-button nbf-resume", "Resume");
  #bar = element("div", "nbf-bar", element("div", ""));
  #notice = element("p", "nbf-notice");

  /** `act` takes "stop" or "resume". */
  constructor(act) {
    this.#stop.title = "Save a checkpoint and stop. The run can be resumed.";
    this.#resume.title = "Go on from the last checkpoint.";
    for (const [button, action] of [[this.#stop, "stop"], [this.#resume, "resume"]]) {
      button.onclick = () => {
        this.#state.focus({ preventScroll: true }); // the button is about to go, and Tab goes on from here
        button.disabled = true;
        act(action);
      };
    }
    this.#state.tabIndex = -1;
    this.#state.setAttribute("role", "status");
    this.#notice.setAttribute("role", "alert");
    this.#bar.setAttribute("role", "progressbar");
    this.#bar.setAttribute("aria-label", "Training steps");
    const line = element("header", "", this.#name, this.#state, this.#progress, this.#stop, this.#resume);
    this.nodes = [line, this.#bar, this.#notice];
  }

  /** `done` is a share of 1. `notice` is the host's own news, such as a lost connection. */
  show({ name, state, label, progress, done, canStop, canResume }, notice) {
    setText(this.#name, name);
    setText(this.#state, label);
    setText(this.#progress, progress);
    setText(this.#notice, notice);
    for (const [button, offered] of [[this.#stop, canStop], [this.#resume, canResume]]) {
      button.hidden = !offered;
      if (!offered || notice) button.disabled = false;
    }
    const percent = Math.min(100 * done, 100);
    this.#bar.classList.toggle("nbf-waiting", state === "running" && !done);
    this.#bar.firstChild.style.width = `${percent}%`;
    this.#bar.setAttribute("aria-valuenow", Math.round(percent));
  }
}

export const isGoing = (state) => state === "running" || state === "queued";
export const canGoOn = (state) => state === "stopped" || state === "failed";
