"""A run's history as titled groups of lines: what the still picture and the Plotly figure both draw."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nbfinetune.runs.events import Event

COLOURS = ["#3b82f6", "#f97316", "#10b981", "#a855f7", "#ef4444", "#06b6d4", "#ca8a04", "#ec4899"]
BLUE, ORANGE, GREEN = COLOURS[:3]
PALE_BLUE = "#a7c7fb"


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


def smoothed(loss: Line, max_steps: int | None) -> Line:
    """An exponential mean over about a 25th of the run. curves.js computes the same."""
    decay = 1 - 1 / min(max((max_steps or 0) / 25, 3), 200)
    line, total, weight, previous = Line("smoothed", BLUE, loss.x), 0.0, 0.0, -1.0
    for step, value in zip(loss.x, loss.y, strict=True):
        if value is not None:
            keep = decay ** (step - previous)
            total, weight = total * keep + value, weight * keep + 1
        line.y.append(None if value is None else total / weight)
        previous = step
    return line


def _hardware(samples: Sequence[Event]) -> list[Chart]:
    memory: dict[str, Line] = {}
    load: dict[str, Line] = {}

    def add(lines: dict[str, Line], name: str, colour: str, sample: Event, value: float | None) -> None:
        if value is not None:  # a MIG slice, for one, reports no utilisation
            line = lines.setdefault(name, Line(name, colour))
            line.x.append((sample["time"] - samples[0]["time"]) / 60)
            line.y.append(value)

    on_gpu = any(sample.get("gpus") for sample in samples)
    for sample in samples:
        for gpu in sample.get("gpus") or []:
            name, colour = f"GPU {gpu['index']}", COLOURS[gpu["index"] % len(COLOURS)]
            add(memory, name, colour, sample, gpu.get("memory_gib"))
            add(load, name, colour, sample, gpu.get("utilization"))
        if not on_gpu:
            add(memory, "RAM", GREEN, sample, sample.get("memory_gib"))
            add(load, "CPU", GREEN, sample, sample.get("cpu_percent"))
    return [
        Chart("GPU memory (GiB)" if on_gpu else "RAM (GiB)", list(memory.values()), "minutes"),
        Chart("GPU utilisation (%)" if on_gpu else "CPU (%)", list(load.values()), "minutes"),
    ]


def charts_of(
    rows: Sequence[dict[str, Any]], hardware: Sequence[Event], max_steps: int | None
) -> list[Chart]:
    """The charts that have something to draw, the loss first. `rows` are in the order of their steps."""

    def line(key: str, name: str, colour: str = BLUE) -> Line:
        have = [row for row in rows if key in row]
        steps, values = [row["step"] for row in have], [row[key] for row in have]
        return Line(name, colour, steps, values, markers=key.startswith("eval_"))

    loss = line("loss", "train", PALE_BLUE)
    scores = [line("eval_accuracy", "accuracy", GREEN), line("eval_macro_f1", "macro F1", ORANGE)]
    charts = [
        Chart("Loss", [loss, smoothed(loss, max_steps), line("eval_loss", "eval", ORANGE)]),
        Chart("Eval scores", scores),
        Chart("Learning rate", [line("learning_rate", "learning rate")]),
        Chart("Gradient norm", [line("grad_norm", "gradient norm")]),
        Chart("Tokens/s", [line("tokens_per_second", "tokens/s")]),
        *_hardware(hardware),
    ]
    for chart in charts:
        chart.lines = [line for line in chart.lines if line.x]
    return [chart for chart in charts if chart.lines]
