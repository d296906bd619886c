// The list of runs, kept up to date for the sidebar, the status bar and the notifications.

import { Poll } from "@lumino/polling";
import { Signal } from "@lumino/signaling";

import { Client, Gone, Subject, Summary, isGoing, messageOf } from "./client";

const GOING_MS = 1500;
const IDLE_MS = 3000;
const FAILING_MS = 60_000;
const FEW = 3;

/** A deleted run's name can be used again. */
export const keyOf = ({ name, created }: Summary): string => `${created} ${name}`;

export class Runs {
  all: Summary[] = [];
  home = "";
  trouble = "";
  readonly changed = new Signal<this, void>(this);
  readonly ended = new Signal<this, Summary>(this);
  // Also in a hidden tab, where a notification is most wanted.
  private readonly poll = new Poll({
    factory: () => this.fetch(),
    frequency: { interval: IDLE_MS, max: FAILING_MS },
    standby: "never",
  });

  constructor(private readonly client: Client) {}

  async refresh(): Promise<void> {
    await this.poll.refresh();
    await this.poll.tick;
  }

  /** The runs that have these names now, and no later ones. */
  subject(kind: Subject["kind"], names: string[]): Subject {
    const meant = this.all.filter((run) => names.includes(kind === "sweep" ? run.sweep! : run.name));
    return { kind, names, created: meant.map((run) => run.created) };
  }

  private async fetch(): Promise<void> {
    const before = this.home ? new Map(this.all.map((run) => [keyOf(run), run.status])) : null;
    try {
      ({ home: this.home, runs: this.all } = await this.client.runs());
      this.trouble = "";
    } catch (error) {
      this.trouble = error instanceof Gone ? error.message : `The runs cannot be listed: ${messageOf(error)}`;
      throw error;
    } finally {
      this.changed.emit();
    }
    const interval = this.all.some((run) => isGoing(run.status)) ? GOING_MS : IDLE_MS;
    this.poll.frequency = { ...this.poll.frequency, interval };
    const ended = before ? this.all.filter((run) => !isGoing(run.status) && isGoing(before.get(keyOf(run)) ?? "queued")) : [];
    // A run that is new and has ended already failed quickly; but many of them were copied in.
    const copied = ended.filter((run) => !before!.has(keyOf(run))).length > FEW;
    for (const run of ended) if (!copied || before!.has(keyOf(run))) this.ended.emit(run);
  }
}
