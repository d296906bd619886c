// Keeps what a notebook saves of views and panels up to date, where the kernel cannot.
// notebook/live/still.py makes those outputs, and marks them in their metadata.

import { NotebookPanel } from "@jupyterlab/notebook";
import { IOutputModel } from "@jupyterlab/rendermime";
import { KernelMessage } from "@jupyterlab/services";

import { Client, isGoing, isSubject } from "./client";
import { Runs } from "./runs";

const GOING_MS = 10_000;

type Content = Pick<KernelMessage.IDisplayDataMsg["content"], "data" | "metadata">;
type Mark = {
  key: string;
  /** Of a view's picture. */
  subject?: unknown;
  /** Of a panel: what it needs to come back (notebook/panel/saved.py), and the cell that made it. */
  panel?: { given: string };
  cell_id?: string;
};
interface Outputs {
  length: number;
  get(index: number): IOutputModel;
  set(index: number, value: Content & { output_type: "display_data" }): void;
}

const markOf = ({ metadata }: { metadata: object }) => (metadata as { nbfinetune?: Mark }).nbfinetune;

function* savedOutputs(notebook: NotebookPanel) {
  for (const cell of notebook.model?.cells ?? []) {
    const { outputs } = cell as { outputs?: Outputs };
    for (let i = 0; outputs && i < outputs.length; i++) {
      const mark = markOf(outputs.get(i));
      const replace = ({ data, metadata }: Content) => outputs.set(i, { output_type: "display_data", data, metadata });
      if (mark) yield { cell, mark, content: outputs.get(i).toJSON() as unknown as Content, replace };
    }
  }
}

/** JupyterLab forgets at a reload which output a kernel's update is for. */
function takeUpdate(notebook: NotebookPanel, update: Content): void {
  const news = markOf(update);
  for (const { cell, mark, content, replace } of news ? savedOutputs(notebook) : []) {
    if (mark.key !== news!.key) continue;
    if (content.data["text/html"] !== update.data["text/html"] || JSON.stringify(mark) !== JSON.stringify(news)) replace(update);
    // Outputs are cleared when a cell is run. Its metadata is sent to the kernel.
    const maker = [...notebook.model!.cells].find(({ id }) => id === news!.cell_id) ?? cell;
    if (news!.panel) maker.setMetadata("nbfinetune", news!.panel);
  }
}

export function keepSavedOutputsTrue(notebook: NotebookPanel, runs: Runs, client: Client): void {
  const asked = new Map<string, { about: string; at: number }>();

  /** A run goes on, and can be resumed, with no kernel. */
  const renewPictures = () => {
    for (const { mark } of savedOutputs(notebook)) {
      const { key, subject } = mark;
      if (!isSubject(subject)) continue;
      const shown = runs.all.filter((run) => subject.created.includes(run.created));
      const about = shown.map((run) => [run.created, run.label, run.step]).join();
      const last = asked.get(key);
      const isDue = !last || !shown.some((run) => isGoing(run.status)) || Date.now() - last.at > GOING_MS;
      // Some of a comparison's runs may be only where the kernel is.
      if (shown.length < (subject.kind === "compare" ? subject.created.length : 1)) continue;
      if (about === last?.about || !isDue) continue;
      asked.set(key, { about, at: Date.now() });
      const renew = (still: Record<string, string>) => {
        for (const { mark: now, content, replace } of savedOutputs(notebook)) {
          const isSame = now.key === key && isSubject(now.subject) && now.subject.created.join() === subject.created.join();
          if (isSame && content.data["text/plain"] !== still["text/plain"]) replace({ ...content, data: { ...content.data, ...still } });
        }
      };
      client.still(subject, key).then(renew, () => asked.delete(key));
    }
  };

  runs.changed.connect(renewPictures, notebook); // until the notebook is disposed of
  notebook.sessionContext.iopubMessage.connect((_, message) => {
    if (KernelMessage.isUpdateDisplayDataMsg(message)) takeUpdate(notebook, message.content);
  });
}
