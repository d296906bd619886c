"""Writes the bash script that starts an attempt. But for `setup`, what the user gave stays text."""

import re
import shlex
import sys

from nbfinetune.launch import container, slurm
from nbfinetune.recipe import Compute, Recipe
from nbfinetune.recipe.function import Function
from nbfinetune.runs.files import write_text
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.supervisor.nodes import ADDRESS
from nbfinetune.supervisor.processes import module_command

_ENVIRONMENT = '"${VIRTUAL_ENV-}:${CONDA_PREFIX-}"'


def supervisor_command(folder: RunFolder, number: int) -> list[str]:
    return module_command("nbfinetune.supervisor", folder.path, number)


def launch_script(asked: Recipe | Function, folder: RunFolder, number: int) -> str:
    compute = asked.compute
    module = "nbfinetune.launch.container" if compute.container else "nbfinetune.supervisor"
    start = f'"$python" -P -m {module} "$run" {number}'
    if compute.slurm is None:
        head, tail = [], [f"exec {start}"]
    else:
        head = [_directive(name, value) for name, value in slurm.options(compute, folder).items()]
        tail = _job(asked, folder, number, start)
    variables = ["set -e", f"run={shlex.quote(str(folder.path))}", f"python={shlex.quote(sys.executable)}"]
    blocks = [["#!/bin/bash", *head], variables, _environment(compute, folder, number), tail]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def environment_script(compute: Compute) -> str:
    """`setup` and `env`, apart from the launch script: Slurm keeps copies of that elsewhere."""
    lines = [f"export {name}={shlex.quote(value)}" for name, value in compute.env.items()]
    if compute.setup:  # the empty line is in case its last one ends in a backslash
        lines = [compute.setup.rstrip(), "", f"after={_ENVIRONMENT}", *lines]
    return "".join(f"{line}\n" for line in lines)


def write_environment(compute: Compute, attempt: Attempt) -> None:
    if script := environment_script(compute):
        write_text(attempt.environment, script)


def _directive(name: str, value: str | bool) -> str:
    if isinstance(value, bool):
        return f"#SBATCH --{name}"
    if not re.fullmatch(r"[\w@%+=:,./-]+", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'  # sbatch's own quoting: no shell reads this
    return f"#SBATCH --{name}={value}"


def _environment(compute: Compute, folder: RunFolder, number: int) -> list[str]:
    source = f'source "$run/{folder.attempt(number).environment.relative_to(folder.path)}"'
    if not compute.setup:
        return [source] if compute.env else []
    return [
        "# If compute.setup activates a venv or a conda environment, the run uses that Python.",
        f"before={_ENVIRONMENT}",
        source,
        '[[ $after == "$before" ]] || python=python',
    ]


def _job(asked: Recipe | Function, folder: RunFolder, number: int, start: str) -> list[str]:
    compute, lines = asked.compute, []
    if compute.nodes > 1:
        lines += [
            "# The ranks meet on this node, at a port that the system chooses. Its name need not resolve.",
            f'{ADDRESS}=$(sinfo --all --noheader --nodes="$SLURMD_NODENAME" --format=%o | head -n 1)',
            f"export {ADDRESS}",
            "",
        ]
    srun = ["srun", "--kill-on-bad-exit", "--cpu-bind=none"]
    if cpus := slurm.options(compute, folder).get("cpus-per-task"):
        srun.append(shlex.quote(f"--cpus-per-task={cpus}"))  # some versions of srun do not inherit it
    if compute.container and compute.container.runtime == "pyxis":
        lines += container.pyxis_lines(asked, folder)
        start = f'"${{container[@]}}" python3 -P -m nbfinetune.supervisor "$run" {number}'
    requeue = folder.requeue_request.relative_to(folder.path)
    return [
        *lines,
        "# One task a node starts that node's ranks. At a signal they save a checkpoint, so we outwait it.",
        "trap : TERM",
        f"{' '.join(srun)} {start}",
        "",
        "# Interrupted with steps still to do. A job that Slurm is already ending is left to Slurm.",
        f'if [[ -e $run/{requeue} && $(squeue -h -j "$SLURM_JOB_ID" -o %T) == RUNNING ]]; then',
        '    scontrol requeue "$SLURM_JOB_ID"',
        "fi",
    ]
