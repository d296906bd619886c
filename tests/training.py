"""Starting tiny runs, and reading what they left."""

import contextlib
import os
import shlex
import subprocess
import sys
import time
from importlib.machinery import PathFinder
from unittest import mock

from safetensors.numpy import load_file

import nbfinetune
from nbfinetune.recipe.load import load_recipe

# Not importlib.util.find_spec: conftest.py hides DeepSpeed from the tests' own process.
HAS_DEEPSPEED = PathFinder.find_spec("deepspeed") is not None


def recipe(model, data, **overrides):
    """`train__max_steps=3` sets train.max_steps."""
    keys = {
        "model": model,
        "data": {"source": str(data)},
        "train": {"max_steps": 6, "learning_rate": 1e-2, "per_device_train_batch_size": 2},
        "compute": {"gpus": 0},
    }
    return load_recipe(keys, {key.replace("__", "."): value for key, value in overrides.items()})


def start(model, data, name=None, **overrides):
    return nbfinetune.finetune(recipe(model, data, **overrides), name)


@contextlib.contextmanager
def own_imports():
    """The workers of an attempt that is started in this block are new processes, as a user's are."""
    with mock.patch.dict(os.environ, PRELOADED_SERVER=""):
        yield


def waiting_for(path):
    """A `compute.setup` that keeps a run queued until this file exists."""
    return f"until test -e {shlex.quote(str(path))}; do sleep 0.1; done"


def curve(run, column="loss"):
    """By step."""
    return run.metrics.set_index("step")[column].dropna().to_dict()


def weights(folder):
    return {
        name: array for path in folder.glob("*model.safetensors") for name, array in load_file(path).items()
    }


def notes(run):
    from nbfinetune.runs.events import History
    from nbfinetune.runs.folder import RunFolder

    return "\n".join(note["text"] for note in History(RunFolder(run.folder)).notes)


def wait_until(condition, seconds=300):
    deadline, used = time.monotonic() + seconds, time.thread_time()
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        # A costly condition is looked at less often, or it would take the CPU from what it waits for.
        time.sleep(min(0.02 + 10 * (time.thread_time() - used), 0.25))
        used = time.thread_time()
    return result


def wait_for_step(run, step):
    wait_until(lambda: max(curve(run), default=0) >= step or run.status not in ("queued", "running"))
    assert run.status == "running", run.error


def cli(*arguments, **options):
    command = [sys.executable, "-P", "-m", "nbfinetune", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)
