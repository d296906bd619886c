// What a run's events add up to. No DOM and no transport, so that any host can feed it.

const BUCKETS = 500;
const METRICS = [
  "loss", "eval_loss", "learning_rate", "grad_norm", "tokens_per_second", "eval_accuracy", "eval_macro_f1",
];

/** A line that keeps every point, and gives a bounded number to draw: each stretch's lowest and highest. */
export class Series {
  x = [];
  y = [];
  #buckets = []; // pairs of indices: [lowest, highest]
  #width = 1;

  add(x, y) {
    const index = this.x.push(x) - 1;
    this.y.push(y);
    const point = [index, index];
    this.#buckets.push(index % this.#width ? this.#join(this.#buckets.pop(), point) : point);
    if (this.#buckets.length > BUCKETS) {
      const old = this.#buckets;
      this.#buckets = old.flatMap((pair, i) => (i % 2 ? [] : [this.#join(pair, old[i + 1] ?? pair)]));
      this.#width *= 2;
    }
  }

  #join(a, b) {
    const y = this.y; // null stands for NaN, and gives way to any number
    return [
      (y[b[0]] ?? Infinity) < (y[a[0]] ?? Infinity) ? b[0] : a[0],
      (y[b[1]] ?? -Infinity) > (y[a[1]] ?? -Infinity) ? b[1] : a[1],
    ];
  }

  /** The points to draw. Zooming in to `range` brings back those that were left out. */
  points(range) {
    if (range && this.#width > 1) {
      const part = new Series();
      const end = Math.min(this.#firstAfter(range[1]) + 1, this.x.length);
      for (let i = Math.max(this.#firstAfter(range[0]) - 1, 0); i < end; i++) part.add(this.x[i], this.y[i]);
      return part.points();
    }
    const ends = this.x.length ? [0, this.x.length - 1] : [];
    const kept = [...new Set([...this.#buckets.flat(), ...ends])].sort((a, b) => a - b);
    return { x: kept.map((i) => this.x[i]), y: kept.map((i) => this.y[i]) };
  }

  #firstAfter(x) {
    let [low, high] = [0, this.x.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.x[middle] > x) high = middle;
      else low = middle + 1;
    }
    return low;
  }
}

/** A run as far as it has been seen. The event kinds are those of runs/events.py. */
export class Curves {
  series = new Map();
  notes = [];
  phase = null;
  step = 0;
  maxSteps = null;
  confusion = null;
  #paces = [];
  #began = null;
  #mean = { sum: 0, weight: 0 };

  take(events) {
    for (const event of events) {
      if (event.kind === "start") this.#start(event);
      else if (event.kind === "metrics") this.#metrics(event);
      else if (event.kind === "hardware") this.#hardware(event);
      else if (event.kind === "phase") this.phase = event.phase;
      else if (event.kind === "note" && !this.notes.some((note) => note.text === event.text)) {
        this.notes.push(event);
      }
    }
  }

  /** From the median pace of the last steps, or null before the first. */
  get secondsLeft() {
    if (!this.#paces.length || !this.maxSteps) return null;
    return [...this.#paces].sort((a, b) => a - b)[this.#paces.length >> 1] * (this.maxSteps - this.step);
  }

  #start({ step, max_steps }) {
    [this.step, this.maxSteps] = [step, max_steps];
    // An earlier attempt may have run on past the checkpoint that this one starts from.
    this.series.delete("smoothed");
    this.#mean = { sum: 0, weight: 0 };
    for (const name of METRICS) {
      const old = this.series.get(name);
      this.series.delete(name);
      old?.x.forEach((x, i) => x <= step && this.#metric(name, x, old.y[i]));
    }
  }

  #metrics(event) {
    this.step = event.step;
    for (const name of METRICS) if (name in event) this.#metric(name, event.step, event[name]);
    if (event.eval_confusion) this.confusion = event.eval_confusion;
    if (event.step_seconds && this.#paces.push(event.step_seconds) > 50) this.#paces.shift();
  }

  #metric(name, step, value) {
    const previous = this.series.get(name)?.x.at(-1) ?? -1;
    if (step <= previous) return; // a resumed attempt measures its first step again
    this.#add(name, step, value);
    if (name !== "loss") return;
    // The same mean as `smoothed` in charts.py.
    const keep = (1 - 1 / Math.min(Math.max((this.maxSteps ?? 0) / 25, 3), 200)) ** (step - previous);
    const { sum, weight } = this.#mean;
    if (value !== null) this.#mean = { sum: sum * keep + value, weight: weight * keep + 1 };
    this.#add("smoothed", step, value === null ? null : this.#mean.sum / this.#mean.weight);
  }

  #hardware(event) {
    this.#began ??= event.time;
    // A MIG slice, for one, reports no utilisation.
    const add = (name, value) => value != null && this.#add(name, (event.time - this.#began) / 60, value);
    // A key is the quantity, and for one line of several its colour's number and its name.
    for (const gpu of event.gpus ?? []) {
      const number = (event.node ?? 0) * event.gpus.length + gpu.index;
      const line = `${number}/${event.host ? `${event.host} ` : ""}GPU ${gpu.index}`;
      add(`gpu_memory/${line}`, gpu.memory_gib);
      add(`gpu_utilization/${line}`, gpu.utilization);
    }
    if (event.host) {
      const line = `${event.node}/${event.host}`;
      add(`memory/${line}`, event.memory_gib);
      add(`cpu/${line}`, event.cpu_percent);
      add(`disk/${line}`, event.disk_mib_per_second);
      add(`network/${line}`, event.network_mib_per_second);
    } else if (!event.gpus?.length) {
      add("memory", event.memory_gib);
      add("cpu", event.cpu_percent);
    }
  }

  #add(name, x, y) {
    if (!this.series.has(name)) this.series.set(name, new Series());
    this.series.get(name).add(x, y ?? null);
  }
}
