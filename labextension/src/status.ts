// Progress in the status bar, and a notification when a run ends.

import { JupyterFrontEnd } from "@jupyterlab/application";
import { Notification } from "@jupyterlab/apputils";
import { IStatusBar } from "@jupyterlab/statusbar";
import { Widget } from "@lumino/widgets";

import { Subject, Summary, isGoing, subjectOf } from "./client";
import { COMMANDS } from "./ids";
import { percentOf } from "./row";
import { Runs } from "./runs";
import { element } from "./shared";

type Commands = JupyterFrontEnd["commands"];

export function showProgress(statusBar: IStatusBar, runs: Runs, commands: Commands): void {
  const [text, done] = [element("span", ""), element("div", "")];
  const button = element("button", "", text, element("div", "nbf-bar", done));
  const item = new Widget({ node: element("div", "nbf-status", button) });
  const going = () => runs.all.filter((run) => isGoing(run.status));
  const first = () => going().find((run) => run.status === "running") ?? going()[0];
  button.title = "Open the run";
  button.onclick = () => void commands.execute(COMMANDS.open, subjectOf(first()));
  runs.changed.connect(() => {
    const [run, others] = [first(), going().length - 1];
    if (!run) return;
    const progress = run.step && run.max_steps && run.label !== "stopping" ? `${Math.floor(percentOf(run))}%` : run.label;
    text.textContent = `${run.name}: ${progress}${others ? ` (and ${others} more)` : ""}`;
    done.style.width = `${percentOf(run)}%`;
  });
  const isActive = () => going().length > 0;
  statusBar.registerStatusItem("nbfinetune:progress", { item, align: "left", rank: 10, isActive, activeStateChanged: runs.changed });
}

export function announceEnds(runs: Runs, commands: Commands): void {
  const announce = (text: string, status: Summary["status"], subject: Subject) => {
    const open = { label: "Open", callback: () => void commands.execute(COMMANDS.open, subject) };
    const type = status === "failed" ? "error" : status === "finished" ? "success" : "info";
    Notification.emit(text, type, { actions: [open], autoClose: status === "failed" ? 20_000 : 8000 });
  };
  let announced: Summary[] | null = null;
  runs.ended.connect((_, { name, status, error, sweep }) => {
    if (!sweep || status === "failed") {
      const ending = { failed: `failed: ${error}`, stopped: "was stopped." }[status as string] ?? "has finished.";
      announce(`${name} ${ending}`, status, runs.subject("run", [name]));
    }
    // Once for a sweep, though several of its runs may have ended since the last look.
    const members = runs.all.filter((run) => sweep && run.sweep === sweep);
    if (!sweep || members.some((run) => isGoing(run.status)) || announced?.[0] === members[0]) return;
    announced = members;
    const finished = members.filter((run) => run.status === "finished").length;
    const text = `The sweep ${sweep} has ended: ${finished} of ${members.length} runs finished.`;
    announce(text, finished ? "finished" : "stopped", runs.subject("sweep", [sweep]));
  });
}
