"""Asks Slurm to take and to end a job."""

import re
import shutil
import subprocess
import time

from nbfinetune.errors import InputError
from nbfinetune.plan.hardware.placement import GPU_VARIABLES, expected_placement
from nbfinetune.recipe import Compute
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.queue import SlurmJob
from nbfinetune.supervisor.processes import child_environment

_WARNING_SECONDS = 300  # for one more step, and a checkpoint
_CPUS_PER_GPU = 4  # left to itself, Slurm may give all of a node's ranks one core
_OF_THE_OUTER_JOB = re.compile(r"(SLURM_(?!CONF|JWT$|CLUSTERS$)|SLURMD_|SRUN_|PMIX?_)")
# A trial fails on these even if the job would only have to wait, so sbatch itself is left to judge them.
_MAY_PASS = re.compile(r"Required (node|partition) not available|accounting/QOS policy|nodes are busy")
_NO_SUCH_NODES = "Requested node configuration is not available"


def _seconds(limit: str) -> int | None:
    """Of a time limit in one of sbatch's forms."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def options(compute: Compute, folder: RunFolder) -> dict[str, str | bool]:
    """Everything that sbatch is told. The recipe's options win over our defaults."""
    if re.search(r"[\\\x00-\x1f]", str(folder.path)):
        raise InputError(
            f"Slurm cannot write a log under {str(folder.path)!r}. "
            "Set NBFINETUNE_HOME to a path with no backslash or line break."
        )
    given, placement = compute.slurm or {}, expected_placement(compute)
    ranks = placement.ranks // compute.nodes
    ours: dict[str, str | bool] = {
        "job-name": folder.name,
        "nodes": str(compute.nodes),
        "ntasks-per-node": "1",
    }
    if placement.on_gpu and "gpus-per-node" not in given and "gpu" not in str(given.get("gres")):
        ours["gres"] = ",".join([f"gpu:{ranks}", *([str(given["gres"])] if given.get("gres") else [])])
        given = {name: value for name, value in given.items() if name != "gres"}
    if not (given.get("exclusive") is True or given.get("cpus-per-gpu")):
        ours["cpus-per-task"] = str(ranks * (_CPUS_PER_GPU if placement.on_gpu else 1))
    limit = _seconds(str(given.get("time"))) or 4 * _WARNING_SECONDS
    ours["signal"] = f"USR1@{min(_WARNING_SECONDS, max(limit // 4, 1))}"
    ours["no-requeue" if given.get("requeue") is False or given.get("no-requeue") else "requeue"] = True
    ours["output"] = str(folder.path).replace("%", "%%") + "/" + folder.slurm_log("%j").name
    ours["open-mode"] = "append"
    ours["export"] = "ALL"
    return {name: value for name, value in (ours | given).items() if value is not False}


def _environment() -> dict[str, str]:
    """A job sent from inside another would inherit that one's CPU binding, memory, GPUs and scratch."""
    env = child_environment()
    outer = ("TMPDIR",) if "SLURM_JOB_ID" in env else ()
    return {
        name: value
        for name, value in env.items()
        if not (_OF_THE_OUTER_JOB.match(name) or name in (*GPU_VARIABLES, *outer))
    }


def _sbatch(compute: Compute, folder: RunFolder, *arguments: str) -> subprocess.CompletedProcess[str]:
    if not shutil.which("sbatch"):
        raise InputError(
            "compute.slurm: there is no sbatch here. Start on a login node, or name one in compute.host."
        )
    # The script has these too, but there a variable such as SBATCH_ACCOUNT would overrule them.
    words = [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in options(compute, folder).items()
    ]
    return subprocess.run(
        ["sbatch", *words, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=_environment(),
    )


def _refusal(said: str) -> InputError:
    lines = [re.sub(r"^(sbatch: )?(error: )?", "", line) for line in said.strip().splitlines()]
    reason = "; ".join(line for line in lines if not line.startswith("Try ")).rstrip(".")
    return InputError(
        f"Slurm refuses the job: {reason}. Change compute.slurm, compute.nodes or compute.gpus; "
        "`sinfo` shows what there is."
    )


def check_accepted(compute: Compute, folder: RunFolder) -> None:
    """Also finds a job for too many nodes, which sbatch would take and leave pending for ever."""
    trial = _sbatch(compute, folder, "--test-only", "--wrap=true")
    if not trial.returncode or _MAY_PASS.search(trial.stderr):
        return
    if _NO_SUCH_NODES in trial.stderr:  # it says the same of nodes that are out of service
        out = subprocess.run(["sinfo", "--noheader", "--list-reasons"], capture_output=True, text=True)
        if out.stdout.strip():
            return
    raise _refusal(trial.stderr)


def submit(compute: Compute, folder: RunFolder, attempt: Attempt) -> SlurmJob:
    said = _sbatch(compute, folder, "--parsable", str(attempt.script))
    # A site's wrapper may print more than the id.
    if said.returncode or not (match := re.search(r"^(\d+)(?:;(\S+))?$", said.stdout, re.MULTILINE)):
        raise _refusal(said.stderr or said.stdout)
    return SlurmJob(match[1], str(options(compute, folder)["job-name"]), match[2])


def cancel_unless_training(attempt: Attempt, force: bool = False) -> None:
    """A job whose supervisor is up sees the request to stop, and ends after a checkpoint."""
    if not (job := SlurmJob.of(attempt)) or (answer := job.state(attempt, fresh=True)).ended:
        return
    is_up = attempt.claim.exists() and (answer.state == "RUNNING" or answer.trouble)
    if force or not is_up:
        job.call("scancel", f"--name={job.name}", job.id)
        job.state(attempt, fresh=True)


def wait_until_gone(attempt: Attempt, patience: float = 60) -> None:
    """A job stays in the queue for a moment after its run has ended."""
    job, deadline = SlurmJob.of(attempt), time.monotonic() + patience
    while job and time.monotonic() < deadline:
        answer = job.state(attempt, fresh=True)
        if answer.ended or answer.trouble:
            return
        if answer.state == "PENDING":  # it was requeued as it ended
            cancel_unless_training(attempt)
        time.sleep(1)
