// One run in the sidebar.

import { LabIcon, codeIcon, deleteIcon, runIcon, searchIcon, stopIcon } from "@jupyterlab/ui-components";

import { Subject, Summary, isGoing, subjectOf } from "./client";
import { compareIcon } from "./icon";
import { COMMANDS } from "./ids";
import { element, setText } from "./shared";

const SVG = "http://www.w3.org/2000/svg";
const [WIDTH, HEIGHT] = [60, 26];
const whole = new Intl.NumberFormat("en-US");
const brief = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const moment = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const icons = new Map<LabIcon, HTMLElement>();

export function iconButton(icon: LabIcon, label: string, click: () => void): HTMLButtonElement {
  if (!icons.has(icon)) icons.set(icon, icon.element({ tag: "span" }));
  const button = element("button", "nbf-icon", icons.get(icon)!.cloneNode(true));
  button.title = button.ariaLabel = label;
  button.onclick = click;
  return button;
}

export function percentOf({ step, max_steps }: Summary): number {
  return max_steps ? Math.min((100 * step) / max_steps, 100) : 0;
}

function pointsOf(curve: Summary["curve"]): string {
  const known = curve.filter((point): point is [number, number] => typeof point[1] === "number");
  const [xs, ys] = [0, 1].map((axis) => {
    const values = known.map((point) => point[axis]);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    return values.map((value) => (high > low ? (value - low) / (high - low) : 0.5));
  });
  return xs.map((x, i) => `${(x * WIDTH).toFixed(1)},${((1 - ys[i]) * HEIGHT).toFixed(1)}`).join(" ");
}

export class Row {
  readonly name: string;
  readonly node: HTMLElement;
  readonly box = element("input", "");
  private readonly state = element("b", "");
  private readonly steps = element("span", "");
  private readonly about = element("span", "");
  private readonly line = document.createElementNS(SVG, "polyline");
  private readonly bar = element("div", "nbf-bar", element("div", ""));
  private readonly actions = element("div", "nbf-actions");
  private readonly open: HTMLButtonElement;
  private shown = "";
  private offered = "";

  constructor(
    run: Summary,
    private readonly execute: (command: string, subject: Subject) => void,
  ) {
    const name = (this.name = run.name);
    this.box.type = "checkbox";
    this.box.title = this.box.ariaLabel = `Compare ${name}`;
    this.open = element("button", "nbf-open", name);
    this.open.onclick = () => execute(COMMANDS.open, subjectOf(run));
    const curve = document.createElementNS(SVG, "svg");
    curve.append(this.line);
    curve.ariaHidden = "true";
    const facts = element("div", "nbf-facts", element("span", "", this.state, this.steps), this.about, curve);
    this.node = element("li", "nbf-row", this.box, this.open, this.actions, facts, this.bar);
  }

  show(run: Summary): void {
    if (this.shown === (this.shown = JSON.stringify(run))) return;
    const last = run.curve.at(-1)?.[1];
    const value = last === undefined ? "" : `${run.metric} ${last === null ? "NaN" : brief.format(last)}`;
    const about = run.error ?? run.detail ?? [value, run.model?.split("/").at(-1)].filter(Boolean).join(" · ");
    const steps = [run.step, run.max_steps].filter((count) => count !== null).map((count) => whole.format(count));
    this.node.dataset.state = run.status;
    this.open.title = [run.name, run.model, moment.format(run.created * 1000)].filter(Boolean).join("\n");
    setText(this.state, run.label);
    setText(this.steps, run.step || run.max_steps ? ` ${steps.join("/")}` : "");
    setText(this.about, (this.about.title = about || (run.phase ?? "")));
    this.line.setAttribute("points", pointsOf(run.curve));
    this.bar.hidden = run.status !== "running";
    (this.bar.firstChild as HTMLElement).style.width = `${percentOf(run)}%`;
    this.offer(run);
  }

  private offer(run: Summary): void {
    const { status, label, sweep, has_output, model } = run;
    const canResume = status === "stopped" || status === "failed";
    const every: [unknown, LabIcon, string, string][] = [
      [sweep, compareIcon, "Open the sweep", COMMANDS.open],
      [has_output && model && !isGoing(status), searchIcon, "Insert cells to find wrong rows and fork", COMMANDS.insertExplore],
      [has_output && model && !isGoing(status), codeIcon, "Insert merge and register cells", COMMANDS.insertExport],
      [isGoing(status) && label !== "stopping", stopIcon, "Stop", COMMANDS.stop],
      [canResume, runIcon, "Resume", COMMANDS.resume],
      [!isGoing(status), deleteIcon, "Delete", COMMANDS.remove],
    ];
    const offers = every.filter(([wanted]) => wanted && label !== "deleting");
    if (this.offered === (this.offered = offers.map((offer) => offer[2]).join())) return;
    const hadFocus = this.actions.contains(document.activeElement);
    const buttons = offers.map(([, icon, title, command]) => {
      const subject: Subject = command === COMMANDS.open ? { kind: "sweep", names: [sweep!] } : subjectOf(run);
      return iconButton(icon, title, () => this.execute(command, subject));
    });
    this.actions.replaceChildren(...buttons);
    if (hadFocus) this.open.focus();
  }
}
