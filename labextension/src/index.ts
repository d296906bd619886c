import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette, WidgetTracker } from "@jupyterlab/apputils";
import { IEditorExtensionRegistry } from "@jupyterlab/codemirror";
import { ILauncher } from "@jupyterlab/launcher";
import { INotebookTracker, NotebookActions, NotebookPanel } from "@jupyterlab/notebook";
import { IStatusBar } from "@jupyterlab/statusbar";

import { Cells } from "./cells";
import { Client, Subject } from "./client";
import { addCommands } from "./commands";
import { Hooks, follow } from "./follow";
import { highlightRecipes } from "./highlight";
import { CARD_PICTURE } from "./icon";
import { COMMANDS } from "./ids";
import { addRenderer } from "./renderer";
import { Runs } from "./runs";
import { keepSavedOutputsTrue } from "./saved";
import { page } from "./shared";
import { Sidebar } from "./sidebar";
import { announceEnds, showProgress } from "./status";
import { Tab } from "./tab";

/** The widget manager marks them when a kernel restarts, but not when it is shut down or replaced. */
function markWidgetsOfAnEndedKernel({ sessionContext, content }: NotebookPanel): void {
  sessionContext.kernelChanged.connect((_, { oldValue }) => {
    for (const { node } of oldValue ? content.widgets : []) {
      node.querySelectorAll(".nbf-saved-below, .nbf-needs-kernel").forEach((widget) => widget.classList.add("jupyter-widgets-disconnected"));
    }
  });
}

const runsPlugin: JupyterFrontEndPlugin<void> = {
  id: "nbfinetune:runs",
  description: "The sidebar, tabs, commands and kernel-free live views of fine-tuning runs.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ILayoutRestorer, ICommandPalette, ILauncher, IStatusBar],
  activate: (
    app: JupyterFrontEnd,
    notebooks: INotebookTracker,
    restorer: ILayoutRestorer | null,
    palette: ICommandPalette | null,
    launcher: ILauncher | null,
    statusBar: IStatusBar | null,
  ) => {
    const client = new Client(app.serviceManager.serverSettings);
    const runs = new Runs(client);
    const cells = new Cells(app, notebooks);
    const sidebar = new Sidebar(runs, app.commands);
    const tabs = new WidgetTracker<Tab>({ namespace: "nbfinetune" });
    addCommands(app, { client, runs, cells, sidebar, tabs });

    const extend = (notebook: NotebookPanel) => {
      addRenderer(notebook.content.rendermime, client);
      keepSavedOutputsTrue(notebook, runs, client);
      markWidgetsOfAnEndedKernel(notebook);
    };
    notebooks.forEach(extend);
    notebooks.widgetAdded.connect((_, notebook) => extend(notebook));
    // Such a cell is likely to show a chart, and the page has time to spare while the kernel imports.
    NotebookActions.executionScheduled.connect((_, { cell }) => {
      // If it fails, the view tries again and says why.
      if (/nbfinetune|%%finetune/.test(cell.model.sharedModel.getSource())) import("./plotly").catch(() => null);
    });
    // What the widgets may ask of us: see widget.js, cell.js and next.js in static/.
    page.lab = {
      follow: (parent: HTMLElement, subject: Subject, hooks: Hooks) => follow(client, parent, subject, hooks),
      insertCell: (source: string, run?: boolean) => cells.insert([source], run),
    };

    app.shell.add(sidebar, "left", { rank: 250 });
    restorer?.add(sidebar, sidebar.id);
    void restorer?.restore(tabs, { command: COMMANDS.open, args: (tab) => tab.subject, name: (tab) => tab.id });
    for (const command of Object.values(COMMANDS)) palette?.addItem({ command, category: "Fine-tuning" });
    const card = { command: COMMANDS.newNotebook, args: { isLauncher: true }, kernelIconUrl: CARD_PICTURE };
    launcher?.add({ ...card, category: "Notebook", rank: 100 });
    app.contextMenu.addItem({ command: COMMANDS.insertPanel, selector: ".jp-Notebook .jp-CodeCell:has(.nbf-recipe)", rank: 50 });
    if (statusBar) showProgress(statusBar, runs, app.commands);
    announceEnds(runs, app.commands);
  },
};

const yamlPlugin: JupyterFrontEndPlugin<void> = {
  id: "nbfinetune:yaml",
  description: "Highlights the recipe in a %%finetune cell as YAML.",
  autoStart: true,
  requires: [IEditorExtensionRegistry],
  activate: (_: JupyterFrontEnd, extensions: IEditorExtensionRegistry) => highlightRecipes(extensions),
};

export default [runsPlugin, yamlPlugin];
