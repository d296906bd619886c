// Writes cells into notebooks. It runs none of a user's, and only the panel's of its own.

import { JupyterFrontEnd } from "@jupyterlab/application";
import { INotebookTracker, NotebookActions, NotebookPanel } from "@jupyterlab/notebook";

const LOAD = "%load_ext nbfinetune\nimport nbfinetune";
export const MAGIC = /^\s*%%finetune(?!.*\s--python\b)(\s|$)/;
export const RECIPE_CELL = `%%finetune run
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  source: chats.jsonl  # a file, a hub id or a $variable
  eval: 0.1
lora: {r: 16}
train: {num_train_epochs: 1, learning_rate: 2e-4}`;

// A JSON string is a Python string.
export function exportCells(run: string): string[] {
  const registered = JSON.stringify(run.replace(/[^\p{L}\p{N}_-]/gu, "-"));
  return [`run = nbfinetune.Run(${JSON.stringify(run)})\nrun.merge()`, `run.register(${registered})`];
}

/** From a `%%finetune` cell, if one is given. */
export function panelCell(cell = ""): string {
  const quoted = cell && `"""\\\n${cell.trim().replace(/\\/g, "\\\\").replace(/"(?="")/g, '\\"')}\n"""`;
  return `panel = nbfinetune.Panel(${quoted})\npanel`;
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
  async insert(sources: string[]): Promise<void> {
    this.write(this.notebooks.currentWidget ?? (await this.create()), sources);
  }

  async newNotebook(cwd?: string): Promise<void> {
    const notebook = await this.create(cwd);
    this.write(notebook, [panelCell()]);
    await notebook.sessionContext.ready;
    await NotebookActions.runAll(notebook.content, notebook.sessionContext);
  }

  private async create(cwd?: string): Promise<NotebookPanel> {
    const { kernelspecs } = this.app.serviceManager;
    await kernelspecs.ready;
    const options = { kernelName: kernelspecs.specs?.default, ...(cwd === undefined ? {} : { cwd }) };
    const notebook = (await this.app.commands.execute("notebook:create-new", options)) as NotebookPanel;
    await notebook.context.ready;
    return notebook;
  }

  private write(notebook: NotebookPanel, sources: string[]): void {
    const { content } = notebook;
    const model = content.model!.sharedModel;
    const has = (line: RegExp) => model.cells.some((cell) => line.test(cell.getSource()));
    const needed = MAGIC.test(sources[0]) ? /^%(re)?load_ext nbfinetune/m : /^import .*\bnbfinetune\b/m;
    const cells = [...(has(needed) ? [] : [LOAD]), ...sources];
    const place = content.activeCellIndex + Number(Boolean(content.activeCell?.model.sharedModel.getSource()));
    model.insertCells(Math.max(place, 0), cells.map((source) => ({ cell_type: "code", source, metadata: { trusted: true } })));
    content.activeCellIndex = place + cells.length - sources.length;
    this.app.shell.activateById(notebook.id);
  }
}
