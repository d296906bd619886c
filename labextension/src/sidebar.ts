// The sidebar: every run, with its status, progress and curve.

import { JupyterFrontEnd } from "@jupyterlab/application";
import { addIcon, codeIcon } from "@jupyterlab/ui-components";
import { Widget } from "@lumino/widgets";

import { compareIcon, curveIcon } from "./icon";
import { COMMANDS } from "./ids";
import { Row, iconButton } from "./row";
import { Runs, keyOf } from "./runs";
import { element, setText } from "./shared";

export class Sidebar extends Widget {
  private readonly filter = element("input", "nbf-filter");
  private readonly message = element("p", "");
  private readonly list = element("ul", "nbf-runs");
  private readonly compare: HTMLButtonElement;
  private rows = new Map<string, Row>();

  constructor(
    private readonly runs: Runs,
    private readonly commands: JupyterFrontEnd["commands"],
  ) {
    super();
    this.id = "nbfinetune-runs";
    this.title.icon = curveIcon;
    this.title.caption = "Fine-tuning runs";
    this.addClass("nbf-sidebar");
    this.node.role = "region";
    this.node.ariaLabel = this.title.caption;
    this.compare = iconButton(compareIcon, "Compare the ticked runs", () => {
      void commands.execute(COMMANDS.open, { kind: "compare", names: this.ticked });
    });
    const buttons = [
      iconButton(addIcon, "New fine-tuning notebook", () => void commands.execute(COMMANDS.newNotebook)),
      iconButton(codeIcon, "Insert a %%finetune cell", () => void commands.execute(COMMANDS.insertCell)),
      this.compare,
    ];
    this.filter.type = "search";
    this.filter.placeholder = "Filter";
    this.filter.title = this.filter.ariaLabel = "Filter by name, model or status";
    this.filter.oninput = this.list.onchange = () => this.update();
    this.list.onkeydown = (event) => this.move(event);
    this.node.append(element("header", "", element("h2", "", "Fine-tuning runs"), ...buttons));
    this.node.append(this.filter, this.message, this.list);
    runs.changed.connect(() => this.update());
  }

  /** Oldest first. */
  get ticked(): string[] {
    return [...this.rows.values()].flatMap((row) => (row.box.checked ? [row.name] : [])).reverse();
  }

  protected override onAfterShow(): void {
    this.update();
    void this.runs.refresh();
  }

  protected override onActivateRequest(): void {
    this.filter.focus();
  }

  protected override onUpdateRequest(): void {
    if (!this.isVisible) return;
    const { all, home, trouble } = this.runs;
    const words = this.filter.value.toLowerCase().split(/\s+/);
    const old = this.rows;
    this.rows = new Map();
    let [next, matches] = [this.list.firstChild, 0];
    for (const run of all) {
      const row = old.get(keyOf(run)) ?? new Row(run, (command, args) => void this.commands.execute(command, args));
      this.rows.set(keyOf(run), row);
      row.show(run);
      const text = `${run.name} ${run.model ?? ""} ${run.status} ${run.label}`.toLowerCase();
      row.node.hidden = !words.every((word) => text.includes(word));
      matches += Number(!row.node.hidden);
    }
    for (const [key, row] of old) {
      if (this.rows.has(key)) continue;
      if (next === row.node) next = next.nextSibling;
      row.node.remove();
    }
    // Rows that are in their place are not touched, or they would lose the focus.
    for (const { node } of this.rows.values()) {
      if (node === next) next = next.nextSibling;
      else this.list.insertBefore(node, next);
    }
    const none = all.length ? "No run matches." : `There are no runs in ${home} yet. The + above starts a notebook for one.`;
    setText(this.message, trouble || (matches || !home ? "" : none));
    this.compare.disabled = this.ticked.length < 2;
  }

  private move(event: KeyboardEvent): void {
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!by) return;
    event.preventDefault();
    const rows = [...this.list.querySelectorAll(".nbf-row:not([hidden])")];
    const place = rows.findIndex((row) => row.contains(document.activeElement));
    rows[place + by]?.querySelector<HTMLElement>(".nbf-open")?.focus();
  }
}
