// Draws a cell's live view from the server, so that it needs no kernel. notebook/live/view.py makes the output.

import { IRenderMime, IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { Panel } from "@lumino/widgets";

import { Client, Subject, isSubject } from "./client";
import { follow } from "./follow";
import { hideStill } from "./shared";

const MIME_TYPE = "application/vnd.nbfinetune.view+json";
const AHEAD_OF_WIDGETS = -20;

type Output = {
  subject: Subject;
  /** The key of the still picture below, which is hidden while the view is live. */
  hides?: string;
  /** The key of the widget above, which hides this output for as long as it shows the run itself. */
  stands_in_for?: string;
};

class Renderer extends Panel implements IRenderMime.IRenderer {
  private shown = "";
  private leave = () => {};
  private model: IRenderMime.IMimeModel | null = null;
  private fallback: IRenderMime.IRenderer | null = null;

  constructor(
    private readonly client: Client,
    private readonly registry: IRenderMimeRegistry,
  ) {
    super();
  }

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.model = model;
    const output = model.data[MIME_TYPE] as Output | null;
    // A panel's output is updated every few seconds, for the sake of its picture.
    if (JSON.stringify(output) === this.shown) return this.fallback?.renderModel(model);
    this.shown = JSON.stringify(output);
    this.clear();
    if (!output || !isSubject(output.subject)) return this.fallBack();
    const mark = this.node.appendChild(document.createElement("div"));
    if (output.stands_in_for) mark.className = `nbf-stand-in nbf-still-${output.stands_in_for}`;
    this.leave = follow(this.client, mark, output.subject, {
      shown: () => mark.append(output.hides ? hideStill(output.hides) : ""),
      unavailable: () => void this.fallBack(),
    });
  }

  /** The kernel's runs may be on another machine, or in another home: then the output is as without us. */
  private async fallBack(): Promise<void> {
    const { data, trusted } = this.model!;
    const others = Object.fromEntries(Object.entries(data).filter(([type]) => type !== MIME_TYPE));
    const type = this.registry.preferredMimeType(others, trusted ? "any" : "ensure");
    if (!type) return;
    this.addWidget((this.fallback = this.registry.createRenderer(type)));
    await this.fallback.renderModel(this.model!);
  }

  private clear(): void {
    this.leave();
    this.fallback?.dispose();
    this.fallback = null;
    this.node.replaceChildren();
  }

  override dispose(): void {
    this.clear();
    super.dispose();
  }
}

/** To one notebook's own registry, since only that can draw the notebook's widgets. */
export function addRenderer(registry: IRenderMimeRegistry, client: Client): void {
  const createRenderer = () => new Renderer(client, registry);
  registry.addFactory({ safe: true, mimeTypes: [MIME_TYPE], createRenderer }, AHEAD_OF_WIDGETS);
}
