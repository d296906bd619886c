"""Looking at the test cluster and at the processes of a run."""

import contextlib
import json
import subprocess

import psutil

from tests.training import wait_until

STEPS = 150
# The number of threads changes the rounding, which a high learning rate then makes grow.
TRAINING = {"train__max_steps": STEPS, "compute__env__OMP_NUM_THREADS": 1}
TWO_NODES = TRAINING | {"compute__nodes": 2, "compute__slurm": {}}
AWKWARD = """a b 'c' %j $(touch pwned) `touch pwned` #;*"""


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


@contextlib.contextmanager
def held(folder):
    """Training waits while this block runs, so that no test races a tiny run to its end."""
    rank = ranks_of(folder)[0]
    rank.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.resume()
