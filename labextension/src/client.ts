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
  /** The word to show: the status, the phase, "stopping" or "deleting". */
  label: string;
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

/** A notebook is anyone's file. */
export function isSubject(value: unknown): value is Required<Subject> {
  const { kind, names, created } = (value ?? {}) as Partial<Subject>;
  const named = Array.isArray(names) && names.length > 0 && names.every((name) => /^[\p{L}\p{N}_][^/\\]*$/u.test(name));
  return ["run", "sweep", "compare"].includes(kind!) && named && Array.isArray(created) && created.length > 0;
}

export const subjectOf = ({ name, created }: Summary): Subject => ({ kind: "run", names: [name], created: [created] });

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

/** No answer came from the server, which may be back soon. */
export class Unreachable extends Error {}
const FROM_A_PROXY = [424, 502, 503, 504];

export const isGoing = (state: string): boolean => state === "queued" || state === "running";
export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));

function addressOf({ kind, names, created }: Subject, rest = "", more: Record<string, string> = {}): string {
  const query = new URLSearchParams({ ...more, created: created?.join() ?? "" });
  if (kind === "compare") names.forEach((name) => query.append("run", name));
  return `${kind === "compare" ? kind : `${kind}s/${encodeURIComponent(names[0])}`}${rest}?${query}`;
}

export class Client {
  constructor(private readonly settings: ServerConnection.ISettings) {}

  runs(): Promise<{ home: string; runs: Summary[] }> {
    return this.json("runs");
  }

  feed(subject: Subject, cursor: string): Promise<Feed> {
    return this.json(addressOf(subject, "", { cursor }));
  }

  log(subject: Subject, log: string, cursor: string): Promise<Log> {
    return this.json(addressOf(subject, "/logs", { log, cursor }));
  }

  ofStep(subject: Subject, what: "rows" | "rollouts", step: number): Promise<unknown> {
    return this.json(addressOf(subject, `/${what}/${step}`));
  }

  /** A view's text and picture, by MIME type. */
  still(subject: Subject, key: string): Promise<Record<string, string>> {
    return this.json(addressOf(subject, "/still", { key }));
  }

  async act(subject: Subject, action: "stop" | "resume"): Promise<void> {
    await this.json(addressOf(subject, `/${action}`), "POST");
  }

  async remove(subject: Subject): Promise<void> {
    await this.json(addressOf(subject), "DELETE");
  }

  private request(path: string, method: string): Promise<Response> {
    // Not joined, which would resolve a name of `..`.
    const url = `${URLExt.join(this.settings.baseUrl, "nbfinetune")}/${path}`;
    return ServerConnection.makeRequest(url, { method }, this.settings);
  }

  private async json<Answer>(path: string, method = "GET"): Promise<Answer> {
    const response = await this.request(path, method).catch(() => null);
    if (!response || FROM_A_PROXY.includes(response.status)) throw new Unreachable("The server does not answer.");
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
