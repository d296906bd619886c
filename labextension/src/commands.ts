// The commands. Called from the palette, with no names, they ask which run is meant.

import { JupyterFrontEnd } from "@jupyterlab/application";
import { Dialog, InputDialog, Notification, WidgetTracker, showDialog } from "@jupyterlab/apputils";

import { Cells, MAGIC, RECIPE_CELL, exploreCells, exportCells, panelCell } from "./cells";
import { Client, Subject, Summary, isGoing, messageOf } from "./client";
import { COMMANDS } from "./ids";
import { Runs } from "./runs";
import { Sidebar } from "./sidebar";
import { Tab, idOf } from "./tab";

interface Parts {
  client: Client;
  runs: Runs;
  cells: Cells;
  sidebar: Sidebar;
  tabs: WidgetTracker<Tab>;
}

export function addCommands(app: JupyterFrontEnd, { client, runs, cells, sidebar, tabs }: Parts): void {
  const { commands, shell } = app;

  const forRun = (id: string, label: string, suits: (run: Summary) => boolean, act: (subject: Subject) => Promise<void>) =>
    commands.addCommand(id, {
      label: `${label}…`,
      execute: async (args) => {
        let names = args.names as string[] | undefined;
        if (!names) {
          const items = runs.all.filter(suits).map((run) => run.name);
          if (!items.length) return void Notification.info(`${label}: there is no such run.`, { autoClose: 4000 });
          const { value } = await InputDialog.getItem({ title: label, items });
          if (value === null) return;
          names = [value];
        }
        try {
          const [kind, created] = [(args.kind ?? "run") as Subject["kind"], args.created as number[] | undefined];
          await act(created ? { kind, names, created } : runs.subject(kind, names));
        } catch (error) {
          Notification.error(messageOf(error), { autoClose: 20_000 });
        }
      },
    });
  const acting = (action: "stop" | "resume") => async (subject: Subject) => {
    await client.act(subject, action);
    await runs.refresh();
  };

  forRun(COMMANDS.open, "Open a Fine-tuning Run", () => true, async (subject) => {
    if (!tabs.find((tab) => tab.id === idOf(subject))) {
      const tab = new Tab(client, subject);
      const added = tabs.add(tab);
      shell.add(tab, "main");
      await added;
    }
    shell.activateById(idOf(subject));
  });
  forRun(COMMANDS.stop, "Stop a Fine-tuning Run", (run) => isGoing(run.status), acting("stop"));
  forRun(COMMANDS.resume, "Resume a Fine-tuning Run", (run) => ["stopped", "failed"].includes(run.status), acting("resume"));
  forRun(COMMANDS.remove, "Delete a Fine-tuning Run", (run) => !isGoing(run.status), async (subject) => {
    const { button } = await showDialog({
      title: "Delete the run?",
      body: `${subject.names[0]} will be gone for good, with its checkpoints and its result. What is in MLflow stays.`,
      buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: "Delete" })],
      defaultButton: 0,
    });
    if (!button.accept) return;
    // It may wait for MLflow, and meanwhile the row says "deleting".
    await Promise.all([client.remove(subject), runs.refresh()]);
    tabs.find((tab) => tab.id === idOf(subject))?.dispose();
    await runs.refresh();
  });
  forRun(COMMANDS.insertExport, "Insert Merge and Register Cells", (run) => run.has_output, ({ names }) =>
    cells.insert(exportCells(names[0])),
  );
  forRun(COMMANDS.insertExplore, "Insert Cells to Find Wrong Rows and Fork", (run) => run.has_output, ({ names: [name] }) =>
    cells.insert(exploreCells({ name, step: runs.all.find((run) => run.name === name)?.step ?? 50 })),
  );

  commands.addCommand(COMMANDS.compare, {
    label: "Compare Fine-tuning Runs…",
    execute: async () => {
      const items = runs.all.map((run) => run.name);
      const { value } = await InputDialog.getMultipleItems({ title: "Compare runs", items, defaults: sidebar.ticked });
      if (value?.length) await commands.execute(COMMANDS.open, { kind: "compare", names: value.reverse() });
    },
  });
  commands.addCommand(COMMANDS.showRuns, {
    label: "Show Fine-tuning Runs",
    execute: () => shell.activateById(sidebar.id),
  });
  commands.addCommand(COMMANDS.newNotebook, {
    label: (args) => (args.isLauncher ? "Fine-tune a model" : "New Fine-tuning Notebook"),
    caption: "A new notebook with the fine-tuning panel",
    execute: (args) => cells.newNotebook(args.cwd as string | undefined),
  });
  commands.addCommand(COMMANDS.insertCell, {
    label: "Insert a %%finetune Cell",
    execute: () => cells.insert([RECIPE_CELL]),
  });
  commands.addCommand(COMMANDS.insertPanel, {
    label: () => (MAGIC.test(cells.active) ? "Open This Cell in a Fine-tuning Panel" : "Insert a Fine-tuning Panel"),
    execute: () => cells.insert([panelCell(MAGIC.test(cells.active) ? cells.active : "")]),
  });
}
