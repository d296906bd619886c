"""A run's history as titled groups of lines, for the Plotly figure and for a notebook's saved picture."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any

from nbfinetune.runs.events import NOT_CURVES, Event, History
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

COLOURS = ["#3b82f6", "#f97316", "#10b981", "#a855f7", "#ef4444", "#06b6d4", "#ca8a04", "#ec4899"]
BLUE, ORANGE, GREEN = COLOURS[:3]
PALE_BLUE, GREY = "#a7c7fb", "#9ca3af"
_COLUMNS = 3


@dataclass
class Line:
    name: str
    colour: str
    x: list[float] = field(default_factory=list)
    y: list[float | None] = field(default_factory=list)
    """None stands for NaN."""
    markers: bool = False


@dataclass
class Chart:
    title: str
    lines: list[Line]
    x_unit: str = "step"


def smoothed(loss: Line, max_steps: int | None, parent: Event | None = None) -> Line:
    """An exponential mean over about a 25th of the run. curves.js computes the same.

    That of a fork begins at the end of its `parent`'s.
    """
    decay = 1 - 1 / min(max((max_steps or 0) / 25, 3), 200)
    line, total, weight, previous = Line("smoothed", BLUE, loss.x), 0.0, 0.0, -1.0
    if parent and parent["x"] and loss.x:
        previous, weight = parent["x"][-1], 1 / (1 - decay)
        total, line.x, line.y = weight * parent["y"][-1], [previous, *loss.x], parent["y"][-1:]
    for step, value in zip(loss.x, loss.y, strict=True):
        if value is not None:
            keep = decay ** (step - previous)
            total, weight = total * keep + value, weight * keep + 1
        line.y.append(None if value is None else total / weight)
        previous = step
    return line


_DRAWN = {"learning_rate", "grad_norm", "tokens_per_second", "eval_accuracy", "eval_macro_f1"}
_TITLES = {"accuracy": "Accuracy", "reward_margin": "Reward margin", "reward_accuracy": "Reward accuracy"}
_TITLES |= {
    "kl": "KL estimate",
    "loss": "Loss",
    "teacher_kl": "KL from the teacher",
    "completions/mean_length": "Completion length",
    "completions/clipped_ratio": "Share cut off",
    "completions/unscored_ratio": "Share unscored",
    "frac_reward_zero_std": "Share of equal groups",
    "tools/call_frequency": "Tool calls",
    "tools/failure_frequency": "Share of failed calls",
    "sampling/gap": "Sampler gap",
    "sampling/capped_ratio": "Share of capped ratios",
}
_MOST_OWN_METRICS = 24
_OF_A_GPU = {"GPU memory (GiB)": "memory_gib", "GPU utilisation (%)": "utilization"}
_OF_A_NODE = {
    "RAM (GiB)": "memory_gib",
    "CPU (%)": "cpu_percent",
    "Disk (MiB/s)": "disk_mib_per_second",
    "Network (MiB/s)": "network_mib_per_second",
}


def _hardware(samples: Sequence[Event]) -> list[Chart]:
    charts: dict[str, dict[str, Line]] = {title: {} for title in _OF_A_GPU | _OF_A_NODE}

    def add(title: str, name: str, colour: str, sample: Event, value: float | None) -> None:
        if value is not None:  # a MIG slice, for one, reports no utilisation
            line = charts[title].setdefault(name, Line(name, colour))
            line.x.append((sample["time"] - samples[0]["time"]) / 60)
            line.y.append(value)

    on_gpu = any(sample.get("gpus") for sample in samples)
    for sample in samples:
        host, node, gpus = sample.get("host", ""), sample.get("node", 0), sample.get("gpus") or []
        for gpu in gpus:
            colour = COLOURS[(node * len(gpus) + gpu["index"]) % len(COLOURS)]
            for title, key in _OF_A_GPU.items():
                add(title, f"{host} GPU {gpu['index']}".strip(), colour, sample, gpu.get(key))
        if host or not on_gpu:
            colour = COLOURS[node % len(COLOURS)] if host else GREEN
            for title, key in _OF_A_NODE.items():
                add(title, host or title.split()[0], colour, sample, sample.get(key))
    return [Chart(title, list(lines.values()), "minutes") for title, lines in charts.items()]


def charts_of(
    rows: Sequence[dict[str, Any]],
    hardware: Sequence[Event],
    max_steps: int | None,
    parent: Event | None = None,
) -> list[Chart]:
    """The charts that have something to draw, the loss or reward first. `rows` are in order of step."""

    def line(key: str, name: str, colour: str = BLUE) -> Line:
        have = [row for row in rows if isinstance(row.get(key, ""), int | float | None)]
        steps, values = [row["step"] for row in have], [row[key] for row in have]
        return Line(name, colour, steps, values, markers=key.startswith("eval_"))

    logged = dict.fromkeys(key for row in rows for key in row if key not in NOT_CURVES and key not in _DRAWN)
    names = dict.fromkeys(key.removeprefix("eval_") for key in logged)
    main = "reward" if "reward" in names else "loss"
    own_metrics, raw = [key for key in names if key != main], line(main, "train", PALE_BLUE)
    scores = [line("eval_accuracy", "accuracy", GREEN), line("eval_macro_f1", "macro F1", ORANGE)]
    before = [Line("parent", GREY, parent["x"], parent["y"])] if parent else []
    charts = [
        Chart(
            main.title(),
            [*before, raw, smoothed(raw, max_steps, parent), line(f"eval_{main}", "eval", ORANGE)],
        ),
        Chart("Eval scores", scores),
        *(
            Chart(
                _TITLES.get(key) or re.sub("^rewards/(.*)/mean$", r"Reward: \1", key),
                [line(key, "train"), line(f"eval_{key}", "eval", ORANGE)],
            )
            for key in own_metrics[:_MOST_OWN_METRICS]
        ),
        Chart("Learning rate", [line("learning_rate", "learning rate")]),
        Chart("Gradient norm", [line("grad_norm", "gradient norm")]),
        Chart("Tokens/s", [line("tokens_per_second", "tokens/s")]),
        *_hardware(hardware),
    ]
    for chart in charts:
        chart.lines = [line for line in chart.lines if line.x]
    return [chart for chart in charts if chart.lines]


def overlaid(runs: dict[str, list[Chart]]) -> list[Chart]:
    """A chart for each quantity, with a line for each run. The loss is the smoothed one."""
    charts: dict[str, Chart] = {}
    for number, (name, own) in enumerate(runs.items()):
        for chart in own:
            for line in chart.lines:
                if chart.x_unit == "step" and line.colour not in (PALE_BLUE, GREY):
                    title = chart.title
                    if line.markers:
                        title = f"Eval {title.lower() if line.name == 'eval' else line.name}"
                    drawn = Line(name, COLOURS[number % len(COLOURS)], line.x, line.y, line.markers)
                    charts.setdefault(title, Chart(title, [])).lines.append(drawn)
    return list(charts.values())


def parent_curve(folder: RunFolder) -> Event | None:
    return (read_json(folder.fork) or {}).get("curve")


def _charts(folder: RunFolder) -> list[Chart]:
    history = History(folder)
    rows = [history.rows[step] for step in sorted(history.rows)]
    return charts_of(rows, history.hardware, history.max_steps, parent_curve(folder))


def main_curve(folder: RunFolder, until: int) -> Event:
    """The smoothed loss or reward from the very start, as `x` and `y`, in a few hundred points."""
    lines = [line for chart in _charts(folder)[:1] for line in chart.lines if line.colour in (GREY, BLUE)]
    points = {
        x: y for line in lines for x, y in zip(line.x, line.y, strict=True) if x <= until and y is not None
    }
    steps = sorted(points)[:: -(len(points) // 300 + 1)][::-1]
    return {"x": steps, "y": [points[step] for step in steps]}


def figure(folder: RunFolder) -> "Figure":
    """Every point logged so far: the loss across the top, and the other charts below it."""
    return _figure(folder.name, _charts(folder))


def overlay(title: str, folders: Sequence[RunFolder]) -> "Figure":
    return _figure(title, overlaid({folder.name: _charts(folder) for folder in folders}))


def _figure(title: str, charts: list[Chart]) -> "Figure":
    from plotly.graph_objects import Figure
    from plotly.subplots import make_subplots

    if not charts:
        return Figure(layout={"title": f"{title}: nothing has been logged yet"})
    places = [(0, 0), *(divmod(_COLUMNS + n, _COLUMNS) for n in range(len(charts) - 1))]
    height = places[-1][0] + 1
    specs: list[list[dict[str, Any] | None]] = [[None] * _COLUMNS for _ in range(height)]
    for row, column in places:
        specs[row][column] = {} if row else {"colspan": _COLUMNS}
    result = make_subplots(
        height,
        _COLUMNS,
        specs=specs,
        row_heights=[2, *[1] * (height - 1)],
        subplot_titles=[escape(chart.title) for chart in charts],
    )
    for chart, (row, column) in zip(charts, places, strict=True):
        place = {"row": row + 1, "col": column + 1}
        result.update_xaxes(title={"text": chart.x_unit, "standoff": 4}, **place)
        result.update_yaxes(exponentformat="e", **place)
        for line in chart.lines:
            mode = "lines+markers" if line.markers else "lines"
            style = {"mode": mode, "line_color": line.colour, "showlegend": not row}
            result.add_scatter(x=line.x, y=line.y, name=line.name, **style, **place)
    return result.update_layout(
        title=title, height=200 + 220 * height, hovermode="x", template="plotly_white"
    )
