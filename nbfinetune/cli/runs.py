"""Commands that look at runs, and remove them."""

import json
import sys
import time
from typing import Annotated, Any

import typer

from nbfinetune.api.exports import say
from nbfinetune.api.preview import harmless
from nbfinetune.api.remove import remove
from nbfinetune.api.sweep import Sweep, run_or_sweep
from nbfinetune.cli.arguments import AsJson, RunName
from nbfinetune.errors import InputError
from nbfinetune.plan.plan import Plan
from nbfinetune.runs.events import History, metrics_line
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.rollouts import caption, rollouts_at
from nbfinetune.runs.status import status_of
from nbfinetune.runs.summary import summary_of
from nbfinetune.runs.symptoms import HARDWARE_WINDOW, symptoms
from nbfinetune.secrets import redact, with_names_for


def _describe(folder: RunFolder) -> dict[str, Any]:
    status, history, plan = status_of(folder), History(folder), Plan.read(folder)
    attempts, fork = folder.attempts(), read_json(folder.fork)
    return {
        "name": folder.name,
        "status": status.state,
        "detail": status.detail,
        "error": status.error,
        "created": read_json(folder.info)["created"],
        "model": plan.model_name if plan else None,
        "engine": plan.engine if plan else None,
        "world_size": read_json(attempts[-1].start)["world_size"] if attempts else None,
        "phase": None if status.ended else history.phase,
        "step": history.step,
        "max_steps": history.max_steps,
        "folder": str(folder.path),
        "output": str(folder.output) if folder.output.is_dir() else None,
        "mlflow_run_id": (read_json(folder.tracking) or {}).get("run_id"),
        "forked_from": fork and {key: fork[key] for key in ("parent", "step")},
        "symptoms": list(symptoms(history, history.hardware[-HARDWARE_WINDOW:]).values()),
        "notes": [note["text"] for note in history.notes],
        # The eval loss before training has no step of its own to go with.
        "metrics": [row for row in history.rows.values() if row["step"]],
        "before_training": history.rows.get(0),
    }


def show(name: RunName, as_json: AsJson = False) -> None:
    """Show how a run stands."""
    facts = _describe(RunFolder.open(name))
    if as_json:
        print(json.dumps(facts))
        return
    for key in (
        "name",
        "status",
        "detail",
        "phase",
        "error",
        "model",
        "engine",
        "world_size",
        "folder",
        "output",
    ):
        if facts[key] is not None:
            print(f"{key:<11}{facts[key]}")
    for note in facts["notes"] + facts["symptoms"]:
        print(f"{'note':<11}{note}")
    if facts["metrics"]:
        print(f"{'latest':<11}{metrics_line(facts['metrics'][-1], facts['max_steps'])}")


def ls(as_json: AsJson = False) -> None:
    """List the runs, oldest first."""
    keys = ("name", "status", "created", "model", "step", "max_steps")
    runs = [{key: facts[key] for key in keys} for facts in map(summary_of, RunFolder.all())]
    if as_json:
        print(json.dumps(runs))
        return
    table = [("NAME", "STATUS", "STEP", "STARTED", "MODEL")]
    for run in runs:
        step = f"{run['step']}/{run['max_steps']}" if run["max_steps"] else str(run["step"] or "")
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run["created"]))
        table.append((run["name"], run["status"], step, started, run["model"] or ""))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def logs(name: RunName, rank: Annotated[int | None, typer.Option(help="Only this rank's.")] = None) -> None:
    """Print the logs of a run's latest attempt."""
    folder = RunFolder.open(name)
    attempt = folder.attempts()[-1]
    jobs = sorted(folder.path.glob("slurm-*.log"), key=lambda path: path.stat().st_mtime)
    paths = (
        [*jobs[-1:], *sorted(attempt.path.glob("*.log"))] if rank is None else [attempt.log(f"rank-{rank}")]
    )
    for path in paths:
        if not path.is_file():
            raise InputError(f"The run {name} has no log of rank {rank}. Leave out --rank to see all.")
        if text := path.read_text(errors="replace"):
            print(f"==> {path.stem} <==\n{with_names_for(folder.private_values(), redact(text))}")


def rollouts(
    name: RunName,
    step: Annotated[int | None, typer.Option(help="Default: the latest.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a GRPO step's completions with their rewards, the best first."""
    folder = RunFolder.open(name)
    step = History(folder).step if step is None else step
    if not (groups := rollouts_at(folder, step)):
        raise InputError(
            f"The run {name} has no completions of step {step}. Only a GRPO run's steps have them."
        )
    lines = [f"Step {step}"]
    for group in groups:
        lines += [
            "",
            f"--- {group['prompt']}",
            *(f"[{caption(one)}] {one['completion']}" for one in group["completions"]),
        ]
    text = json.dumps(groups) if as_json else harmless("\n".join(lines))
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def rm(name: RunName) -> None:
    """Remove a run or a sweep, also on its ssh host. Its MLflow run and registered models stay."""
    found = run_or_sweep(name)
    folders = [RunFolder(run.folder) for run in (found.runs if isinstance(found, Sweep) else [found])]
    print("\n".join(remove(folders, say)))
