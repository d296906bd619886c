"""Prints a run's progress in a terminal."""

import shlex
import sys
import time
from datetime import timedelta

import typer

from nbfinetune.api.run import Run
from nbfinetune.runs.events import Event, History, metrics_line
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import status_of
from nbfinetune.runs.symptoms import HARDWARE_WINDOW, symptoms

_EVERY_STEP_PHASES = ("training", "evaluating", "sampling", "saving")


def _line(event: Event, history: History) -> str | None:
    match event["kind"]:
        case "note":
            return event["text"] if event["level"] == "info" else f"{event['level']}: {event['text']}"
        case "phase" if event["phase"] not in _EVERY_STEP_PHASES:
            return f"{event['phase']} ..."
        case "samples":
            return "\n".join(f"> {each['prompt']}\n{each['answer']}" for each in event["answers"])
        case "metrics":
            left = history.seconds_left() if event["step"] == history.step and "loss" in event else None
            eta = f"  {timedelta(seconds=round(left))} left" if left else ""
            return metrics_line(event, history.max_steps) + eta
    return None


def follow(run: Run) -> None:
    """Returns when the run has ended, and raises if it failed."""
    folder = RunFolder(run.folder)
    print(f"Run {run.name}, in {run.folder}", flush=True)
    history, attempt = History(folder), len(folder.attempts())
    events = [e for e in history.first_events if e["attempt"] == attempt and e["kind"] != "hardware"][-30:]
    try:
        ended, detail = False, None
        named: set[str] = set()
        while True:
            for line in filter(None, (_line(event, history) for event in events)):
                print(line, flush=True)
            for kind, text in (
                symptoms(history, history.hardware[-HARDWARE_WINDOW:]).items() if events else ()
            ):
                if kind not in named:
                    named.add(kind)
                    print(text, flush=True)
            if ended:
                break
            time.sleep(0.1)
            status = status_of(folder)  # before the events, so that the last ones are not missed
            if status.detail not in (None, detail):
                print(detail := status.detail, flush=True)
            ended = status.ended
            events = history.update()
        run.wait()
    except KeyboardInterrupt:
        name = shlex.quote(run.name)
        print(
            f"\nThe run goes on. Follow it: nbfinetune wait {name}. Stop it: nbfinetune stop {name}",
            file=sys.stderr,
        )
        raise typer.Exit(130) from None
    print(f"{run.name}: {run.status}" + (f". The result is in {run.output}" if run.output else ""))
