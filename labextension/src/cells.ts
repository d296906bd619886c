// Writes cells into notebooks. It runs only its own, and none of a user's.

import { JupyterFrontEnd } from "@jupyterlab/application";
import { INotebookTracker, NotebookActions, NotebookPanel } from "@jupyterlab/notebook";

type Cell = NotebookPanel["content"]["widgets"][number];

const LOAD = "%load_ext nbfinetune\nimport nbfinetune";
export const MAGIC = /^\s*%%finetune(?!.*\s--python\b)(\s|$)/;
export const RECIPE_CELL = `%%finetune run
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  source: chats.jsonl  # a file, a hub id or a $variable
  eval: 0.1
lora: {r: 16}
train: {num_train_epochs: 1, learning_rate: 2e-4}`;

/** Each names its run, and neither reads nor sets a variable. A JSON string is a Python string. */
export function exportCells(run: string): string[] {
  const registered = JSON.stringify(run.replace(/[^\p{L}\p{N}_-]/gu, "-"));
  return ["merge()", `register(${registered})`].map((call) => `import nbfinetune\n\nnbfinetune.Run(${JSON.stringify(run)}).${call}`);
}

/** The second cell is for the user to complete, once they have looked at the rows. */
export function exploreCells({ name, step }: { name: string; step: number }): string[] {
  const run = `import nbfinetune\n\nnbfinetune.Run(${JSON.stringify(name)})`;
  return [`${run}.suspects().head(20)`, `${run}.fork(max_steps=${2 * step}, exclude=[])  # the ids of wrong rows go in the list`];
}

/** From a `%%finetune` cell, if one is given. */
export function panelCell(cell = ""): string {
  const quoted = cell && `"""\\\n${cell.trim().replace(/\\/g, "\\\\").replace(/"(?="")/g, '\\"')}\n"""`;
  return `import nbfinetune\n\npanel = nbfinetune.Panel(${quoted})\npanel`;
}

export class Cells {
  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly notebooks: INotebookTracker,
  ) {}

  get active(): string {
    return this.notebooks.activeCell?.model.sharedModel.getSource() ?? "";
  }

  /** Below the active cell of the notebook that was last in use, or in a new one. */
  async insert(sources: string[], run = false): Promise<void> {
    const notebook = this.notebooks.currentWidget ?? (await this.create());
    const written = this.write(notebook, sources);
    if (!run) return;
    // To the top, so that there is room for its output. JupyterLab does not move a cell that can be seen.
    void written[0].ready.then(() => requestAnimationFrame(() => written[0].node.scrollIntoView({ block: "start" })));
    await this.run(notebook, written);
  }

  async newNotebook(cwd?: string): Promise<void> {
    const notebook = await this.create(cwd);
    await this.run(notebook, this.write(notebook, ["%load_ext nbfinetune", panelCell()]));
  }

  private async run({ content, sessionContext }: NotebookPanel, cells: Cell[]): Promise<void> {
    await sessionContext.ready;
    if (sessionContext.hasNoKernel) await this.app.commands.execute("notebook:change-kernel");
    await NotebookActions.runCells(content, cells, sessionContext);
  }

  private async create(cwd?: string): Promise<NotebookPanel> {
    const { kernelspecs } = this.app.serviceManager;
    await kernelspecs.ready;
    const options = { kernelName: kernelspecs.specs?.default, ...(cwd === undefined ? {} : { cwd }) };
    const notebook = (await this.app.commands.execute("notebook:create-new", options)) as NotebookPanel;
    await notebook.context.ready;
    return notebook;
  }

  private write(notebook: NotebookPanel, sources: string[]): Cell[] {
    const { content } = notebook;
    const model = content.model!.sharedModel;
    // Only the magic needs another cell. Ours that are Python import what they use.
    const isLoaded = model.cells.some((cell) => /^%(re)?load_ext nbfinetune/m.test(cell.getSource()));
    const cells = MAGIC.test(sources[0]) && !isLoaded ? [LOAD, ...sources] : sources;
    const place = Math.max(content.activeCellIndex + Number(Boolean(content.activeCell?.model.sharedModel.getSource())), 0);
    model.insertCells(place, cells.map((source) => ({ cell_type: "code", source, metadata: { trusted: true } })));
    content.deselectAll();
    content.activeCellIndex = place; // the first, so that Shift+Enter runs them all in turn
    this.app.shell.activateById(notebook.id);
    void content.scrollToItem(place, "center").catch(() => null);
    return content.widgets.slice(place, place + cells.length);
  }
}
