"""Looking at the test cluster and at the processes of a run."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil

from tests.training import wait_until

TWO_NODES = {"compute__nodes": 2, "compute__processes": 1, "compute__slurm": {}}
AWKWARD = """a b 'c' %j $(touch pwned) `touch pwned` #;*"""


def for_workers():
    """The variables that fork and steer workers, for a test's host or container to pass on."""
    names = ("PRELOADED_SERVER", "RANK_HOOK", "FAULT", "OMP_NUM_THREADS")
    paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]
    passed = {name: os.environ[name] for name in names if os.environ.get(name)}
    return passed | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def jobs():
    return output_of("squeue", "--noheader", "--format=%A").split()


def job_of(folder):
    # Slurm lists a job a moment before the submitter has written down its id.
    return json.loads(max(wait_until(lambda: list(folder.glob("attempts/*/job.json")))).read_text())["id"]


def processes_of(folder, module="nbfinetune."):
    """Those that were started with this run's folder as an argument."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            if str(folder) in words and "-m" in words[:4] and words[words.index("-m") + 1].startswith(module):
                found.append(process)
    return found


def ranks_of(folder):
    return sorted(processes_of(folder, "nbfinetune.process.rank"), key=lambda rank: rank.environ()["RANK"])


def at_work(process):
    """The fork of tests/preloaded/server.py that does this process's job, or else the process itself."""
    forks = (each for each in psutil.process_iter(["name"]) if each.info["name"] == f"for-{process.pid}")
    return next(forks, process)


def listening_on(ranks):
    links = [link for rank in ranks for link in at_work(rank).net_connections()]
    return {link.laddr.ip for link in links if link.status == "LISTEN"}
