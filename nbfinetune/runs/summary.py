"""A run's line in a list. It reads a few places of each file, so a long run costs no more than a short."""

import itertools
import os
from pathlib import Path
from typing import Any, BinaryIO

from nbfinetune.runs.events import NOT_CURVES, Event, parse_lines
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.status import status_of

_POINTS = 24
_WINDOW = 1024  # bytes, which hold a few events


def _lines_at(file: BinaryIO, offset: int, size: int) -> bytes:
    block = os.pread(file.fileno(), size, offset)
    return block[block.find(b"\n") + 1 if offset else 0 : block.rfind(b"\n") + 1]


def _spread(path: Path) -> list[Event]:
    """In their order: the first events, some from all through the file, and the last."""
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size <= _POINTS * _WINDOW:
                return parse_lines(_lines_at(file, 0, size))
            # A long note or answer can fill a window, so those at the ends grow until they reach a step.
            for reach in (_WINDOW << n for n in range(1, 12)):
                head, tail = _lines_at(file, 0, reach), _lines_at(file, max(size - reach, 0), reach)
                if b'"metrics"' in head and b'"metrics"' in tail:
                    break
            offsets = range(reach, size - reach - _WINDOW, size // _POINTS)
            middle = [_lines_at(file, offset, _WINDOW) for offset in offsets]
            return parse_lines(b"".join([head, *(part[: part.find(b"\n") + 1] for part in middle), tail]))
    except FileNotFoundError:
        return []


def _phase(attempt: Attempt, events: list[Event]) -> str | None:
    if any(event.get("kind") == "metrics" for event in events):
        events = events[-3:]  # an earlier phase may have ended in a part that was not read
        return next((e["phase"] for e in reversed(events) if e.get("kind") == "phase"), "training")
    events = [*_spread(attempt.node_events(0)), *_spread(attempt.preparation), *events]
    return next((event["phase"] for event in reversed(events) if event.get("kind") == "phase"), None)


def _curve(rows: list[Event]) -> tuple[str | None, list[list[float]]]:
    """The reward or the loss; or for a function that logs neither, its first metric."""
    names = (key for row in rows for key in row if key not in NOT_CURVES and type(row[key]) in (int, float))
    name = next((key for key in ("reward", "loss") for row in rows if key in row), next(names, None))
    points = [[row["step"], row[name]] for row in rows if name in row and name]
    every = -(-len(points) // _POINTS) or 1
    return name, points[::-every][::-1]


def summary_of(folder: RunFolder) -> dict[str, Any]:
    status, attempts = status_of(folder), folder.attempts()
    rows: list[Event] = []
    events: list[Event] = []
    step, max_steps = 0, None
    for attempt in attempts:
        for event in (events := _spread(attempt.events)):
            if event.get("kind") == "metrics":
                step = event["step"]
                rows.append(event)
            elif event.get("kind") == "start":
                step, max_steps = event["step"], event["max_steps"]
                rows = list(itertools.takewhile(lambda row, last=step: row["step"] <= last, rows))  # type: ignore[misc]
    metric, curve = _curve(rows)
    phase = _phase(attempts[-1], events) if attempts and not status.ended else None
    return {
        "name": folder.name,
        "created": read_json(folder.info)["created"],
        "status": status.state,
        "detail": status.detail,
        "error": status.error,
        "phase": phase,
        "label": status.label(phase),
        "step": step,
        "max_steps": max_steps,
        "model": (read_json(folder.plan_file) or {}).get("model_name"),
        "sweep": (read_json(folder.sweep) or {}).get("sweep"),
        "has_output": folder.output.is_dir(),
        "metric": metric,
        "curve": curve,
    }
