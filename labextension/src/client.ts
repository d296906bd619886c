// Makes every request to the server's routes (nbfinetune/server/handlers.py).

import { URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";

export type State = "queued" | "running" | "finished" | "failed" | "stopped";

export interface Summary {
  name: string;
  created: number;
  status: State;
  detail: string | null;
  error: string | null;
  phase: string | null;
  step: number;
  max_steps: number | null;
  model: string | null;
  sweep: string | null;
  has_output: boolean;
  metric: string | null;
  curve: [number, number | null][];
}

/** What a view shows. With `created`, only the very runs that were made at those times will do. */
export type Subject = { kind: "run" | "sweep" | "compare"; names: string[]; created?: number[] };

export interface Feed {
  cursor: string;
  messages: unknown[];
}

export interface Log {
  logs: string[];
  log: string;
  cursor: string;
  text: string;
  replace: boolean;
}

/** The server has no such run, or none of our routes. */
export class Gone extends Error {}

export const isGoing = (state: string): boolean => state === "queued" || state === "running";
export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));

function pathOf({ kind, names }: Subject): string {
  return kind === "compare" ? kind : `${kind}s/${encodeURIComponent(names[0])}`;
}

export class Client {
  constructor(private readonly settings: ServerConnection.ISettings) {}

  runs(): Promise<{ home: string; runs: Summary[] }> {
    return this.json("runs");
  }

  feed(subject: Subject, cursor: string): Promise<Feed> {
    const query = new URLSearchParams({ cursor, created: subject.created?.join() ?? "" });
    if (subject.kind === "compare") subject.names.forEach((name) => query.append("run", name));
    return this.json(`${pathOf(subject)}?${query}`);
  }

  log(run: string, log: string, cursor: string): Promise<Log> {
    return this.json(`runs/${encodeURIComponent(run)}/logs?${new URLSearchParams({ log, cursor })}`);
  }

  async act(subject: Subject, action: "stop" | "resume"): Promise<void> {
    await this.json(`${pathOf(subject)}/${action}`, "POST");
  }

  async remove(subject: Subject): Promise<void> {
    await this.json(pathOf(subject), "DELETE");
  }

  private request(path: string, method: string): Promise<Response> {
    // Not joined, which would resolve a name of `..`.
    const url = `${URLExt.join(this.settings.baseUrl, "nbfinetune")}/${path}`;
    return ServerConnection.makeRequest(url, { method }, this.settings);
  }

  private async json<Answer>(path: string, method = "GET"): Promise<Answer> {
    const response = await this.request(path, method);
    const body = (await response.json().catch(() => ({}))) as { gone?: boolean; message?: string } | null;
    if (body?.gone || response.status === 404) {
      throw new Gone(
        body?.message ?? "The server lacks nbfinetune's routes. Restart JupyterLab, if you have just installed it.",
      );
    }
    if (!response.ok) throw new Error(body?.message ?? `The server answered with HTTP ${response.status}.`);
    return body as Answer;
  }
}
