// Which plots there are, and which lines each has: for one run, and for several overlaid.

export const COLOURS = ["#3b82f6", "#f97316", "#10b981", "#a855f7", "#ef4444", "#06b6d4", "#ca8a04", "#ec4899"];
export const [BLUE, ORANGE, GREEN] = COLOURS;
const SLATE = "#7c93b8"; // stands out by 3 to 1 from a white page, and from a dark one
const GREY = "#9ca3af";
const DASHES = ["solid", "dash", "dot", "dashdot"];
const MOST_OWN_METRICS = 24;

const digits = (n) => (value) =>
  value && Math.abs(value) < 1e-4 ? value.toExponential(1) : value.toLocaleString("en-US", { maximumSignificantDigits: n });
const percent = (value) => `${Math.round(value)}%`;
const gib = (value) => (value < 0.1 ? `${Math.round(value * 1024)} MiB` : `${value.toFixed(1)} GiB`);
const rate = (value) => `${value.toFixed(1)} MiB/s`;

const SCORES = { eval_accuracy: ["accuracy", GREEN], eval_macro_f1: ["macro F1", ORANGE] };
const TITLES = new Map([
  ["accuracy", "Accuracy"],
  ["reward_margin", "Reward margin"],
  ["reward_accuracy", "Reward accuracy"],
  ["kl", "KL estimate"],
  ["teacher_kl", "KL from the teacher"],
]);
// What to keep an eye on in GRPO. They are small, and shares have the scale 0 to 1.
const WATCHED = new Map([
  ["completions/mean_length", { title: "Length" }],
  ["completions/clipped_ratio", { title: "Share cut off", fraction: true }],
  ["frac_reward_zero_std", { title: "Equal groups", fraction: true }],
  ["completions/unscored_ratio", { title: "Share unscored", fraction: true, unlessZero: true }],
  ["tools/call_frequency", { title: "Tool calls" }],
  ["tools/failure_frequency", { title: "Failed calls", fraction: true }],
  ["sampling/gap", { title: "Sampler gap", ticks: ".1~e" }],
  ["sampling/capped_ratio", { title: "Ratios capped", unlessZero: true }],
  ["loss", { title: "Loss" }],
]);
const TRAINING = {
  learning_rate: { title: "Learning rate", format: (value) => value.toExponential(1), ticks: ".1~e" },
  grad_norm: { title: "Gradient norm", format: digits(3) },
  tokens_per_second: { title: "Tokens/s", format: digits(3), ticks: "~s" },
};
const HARDWARE = {
  gpu_memory: { title: "GPU memory", format: gib, unit: " GiB", worst: Math.max },
  gpu_utilization: { title: "GPU utilisation", format: percent, unit: "%", worst: Math.min },
  memory: { title: "RAM", format: gib, unit: " GiB", worst: Math.max },
  cpu: { title: "CPU", format: percent, unit: "%", worst: Math.max },
  disk: { title: "Disk", format: rate, unit: " MiB/s", worst: Math.max },
  network: { title: "Network", format: rate, unit: " MiB/s", worst: Math.max },
};
const KNOWN = new Set([...Object.keys(SCORES), ...Object.keys(TRAINING)]);

const mainMetric = ({ metrics }) => (metrics.has("reward") || metrics.has("eval_reward") ? "reward" : "loss");

/** The metrics of a task or of a user's function. `x` and `eval_x` share a plot. */
function ownMetrics({ metrics }, main) {
  const names = [...metrics.keys()].filter((name) => !KNOWN.has(name)).map((name) => name.replace(/^eval_/, ""));
  return [...new Set(names)].filter((name) => name !== main && !WATCHED.has(name)).slice(0, MOST_OWN_METRICS);
}

function hardwareLines({ hardware }, quantity) {
  return [...hardware].flatMap(([key, series]) => {
    const [name, number, label] = key.split("/");
    if (name !== quantity) return [];
    return [label ? { name: label, colour: COLOURS[number % COLOURS.length], series } : { name: "", colour: GREEN, series }];
  });
}

/** Once a run is no longer `going`, its last hardware samples are of processes that were ending. */
export function plotsOfRun(curves, going) {
  const line = (key, name, colour, more) => ({ name, colour, series: curves.metrics.get(key), ...more });
  const evaluated = { width: 2, markers: true };
  const main = mainMetric(curves);
  const first = [
    { name: "parent", colour: GREY, width: 2, noisy: true, series: curves.parent },
    line(main, "train", SLATE, { width: 1, noisy: true }),
    { name: "smoothed", colour: BLUE, width: 2, series: curves.smoothed.get(main)?.series },
    line(`eval_${main}`, "eval", ORANGE, evaluated),
  ];
  const watched = [...WATCHED].filter(([key, { unlessZero }]) => key !== main && (!unlessZero || curves.metrics.get(key)?.points().y.some(Boolean)));
  const scores = Object.entries(SCORES).map(([key, [name, colour]]) => line(key, name, colour, evaluated));
  const plots = [
    { title: main === "loss" ? "Loss" : "Reward", size: "wide", format: digits(4), lines: first, picks: curves.metrics.get(main) },
    { title: "Eval scores", size: "wide", format: digits(3), lines: scores },
    ...ownMetrics(curves, main).map((key) => ({
      id: `own ${key}`,
      title: TITLES.get(key) ?? key.replace(/^rewards\/(.*)\/mean$/, "Reward: $1"),
      fraction: key === "reward_accuracy",
      size: "half",
      format: digits(4),
      lines: [line(key, "train", BLUE), line(`eval_${key}`, "eval", ORANGE, evaluated)],
    })),
    ...watched.map(([key, spec]) => ({ ...spec, id: `watched ${key}`, format: digits(3), lines: [line(key, "", BLUE)] })),
    ...Object.entries(TRAINING).map(([key, spec]) => ({ ...spec, lines: [line(key, "", BLUE)] })),
    ...Object.entries(HARDWARE).map(([key, spec]) => ({ ...spec, byTime: true, peak: !going, lines: hardwareLines(curves, key) })),
  ];
  return plots
    .map((plot) => ({ id: plot.title, size: "small", ...plot, lines: plot.lines.filter(({ series }) => series?.x.length) }))
    .filter((plot) => plot.lines.length);
}

export function styleOfRun(number) {
  return { colour: COLOURS[number % COLOURS.length], dash: DASHES[Math.floor(number / COLOURS.length) % DASHES.length] };
}

/** A plot for each quantity, with a line for each run. The loss is the smoothed one. */
export function plotsOfRuns(runs, names) {
  const plots = new Map();
  runs.forEach((curves, number) => {
    for (const plot of plotsOfRun(curves).filter(({ byTime }) => !byTime)) {
      for (const line of plot.lines.filter(({ noisy }) => !noisy)) {
        const title = line.markers ? `Eval ${line.name === "eval" ? plot.title.toLowerCase() : line.name}` : plot.title;
        const size = plot.size === "small" ? "small" : "half";
        if (!plots.has(title)) plots.set(title, { ...plot, id: title, title, size, overlay: true, picks: null, lines: [] });
        plots.get(title).lines.push({ ...line, ...styleOfRun(number), name: names[number] });
      }
    }
  });
  const small = (plot) => Number(plot.size === "small");
  return [...plots.values()].sort((a, b) => small(a) - small(b));
}
