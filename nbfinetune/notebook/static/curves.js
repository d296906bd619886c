// What a run's events add up to. No DOM and no transport, so that any host can feed it.

const BUCKETS = 500;
// As in runs/events.py.
const NOT_CURVES = new Set([
  "kind", "attempt", "time", "step", "epoch", "tokens", "step_seconds", "eval_runtime", "peak_memory_gib",
]);

function unpacked(base64) {
  if (Uint8Array.fromBase64) return new Float64Array(Uint8Array.fromBase64(base64).buffer);
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = text.charCodeAt(i);
  return new Float64Array(bytes.buffer);
}

/** A line that keeps every point, and gives a bounded number to draw: each stretch's lowest and highest. */
export class Series {
  x = [];
  y = [];
  #buckets = []; // pairs of indices: [lowest, highest]
  #width = 1;

  add(x, y) {
    const index = this.x.push(x) - 1;
    this.y.push(y);
    if (index % this.#width) {
      const last = this.#buckets.at(-1); // as in #join, in place: a long run comes through here at once
      if ((y ?? Infinity) < (this.y[last[0]] ?? Infinity)) last[0] = index;
      if ((y ?? -Infinity) > (this.y[last[1]] ?? -Infinity)) last[1] = index;
      return;
    }
    this.#buckets.push([index, index]);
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
  /** By the metric's name, which a function's own run chooses freely. */
  metrics = new Map();
  /** Of the loss and of the reward. */
  smoothed = new Map();
  /** By the quantity; for one line of several, also its colour's number and its name: `cpu/0/node1`. */
  hardware = new Map();
  /** Of a fork: its parent's smoothed loss or reward, up to where it left. */
  parent = null;
  samples = [];
  notes = [];
  phase = null;
  step = 0;
  maxSteps = null;
  confusion = null;
  #paces = [];
  #began = null;

  take(events) {
    for (const event of events) {
      if (event.kind === "start") this.#start(event);
      else if (event.kind === "metrics") this.#metrics(event);
      else if (event.kind === "parent") this.#parent(event);
      else if (event.kind === "curves") this.#curves(event);
      else if (event.kind === "samples") this.samples = [...this.samples.filter((old) => old.step < event.step), event];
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
    const earlier = this.metrics;
    [this.metrics, this.smoothed] = [new Map(), new Map()];
    for (const [name, { x, y }] of earlier) this.#extend(name, x.filter((at) => at <= step), y);
    this.samples = this.samples.filter((sample) => sample.step <= step);
  }

  #parent({ x, y }) {
    this.parent = new Series();
    x.forEach((step, i) => this.parent.add(step, y[i]));
  }

  #curves(event) {
    const steps = unpacked(event.steps);
    for (const [name, values] of event.values) this.#extend(name, steps, unpacked(values));
  }

  #metrics(event) {
    this.step = event.step;
    for (const [name, value] of Object.entries(event)) {
      if (!NOT_CURVES.has(name) && (value === null || typeof value === "number")) {
        this.#extend(name, [event.step], [value]);
      }
    }
    if (event.eval_confusion) this.confusion = event.eval_confusion;
    if (event.step_seconds && this.#paces.push(event.step_seconds) > 50) this.#paces.shift();
  }

  #extend(name, steps, values) {
    if (!steps.length) return;
    if (!this.metrics.has(name)) this.metrics.set(name, new Series());
    const series = this.metrics.get(name);
    for (let i = 0; i < steps.length; i++) {
      const previous = series.x.at(-1) ?? -1;
      if (steps[i] <= previous) continue; // a resumed attempt measures its first step again
      const value = Number.isFinite(values[i]) ? values[i] : null;
      series.add(steps[i], value);
      if (name === "loss" || name === "reward") this.#smooth(name, steps[i], steps[i] - previous, value);
    }
  }

  // The same mean as `smoothed` in charts.py.
  #smooth(name, step, gap, value) {
    const span = Math.min(Math.max((this.maxSteps ?? 0) / 25, 3), 200);
    if (!this.smoothed.has(name)) {
      const [series, x, y] = [new Series(), this.parent?.x.at(-1), this.parent?.y.at(-1)];
      this.smoothed.set(name, x === undefined ? { series, sum: 0, weight: 0 } : { series, sum: span * y, weight: span });
      if (x !== undefined) series.add(x, y);
      gap = step - (x ?? step);
    }
    const mean = this.smoothed.get(name);
    if (value !== null) {
      const keep = (1 - 1 / span) ** gap;
      mean.sum = mean.sum * keep + value;
      mean.weight = mean.weight * keep + 1;
    }
    mean.series.add(step, value === null ? null : mean.sum / mean.weight);
  }

  #hardware(event) {
    this.#began ??= event.time;
    // A MIG slice, for one, reports no utilisation.
    const add = (name, value) => value != null && this.#add(name, (event.time - this.#began) / 60, value);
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
    if (!this.hardware.has(name)) this.hardware.set(name, new Series());
    this.hardware.get(name).add(x, y);
  }
}
