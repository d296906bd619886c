"""Runs the training loop with no supervisor: in this process, or on two ranks that serve many runs."""

import contextlib
import gc
import multiprocessing
import os
import socket
import sys
import traceback
from datetime import timedelta
from unittest import mock

import tests.training
from nbfinetune import Run
from nbfinetune.api.start import write_recipe
from nbfinetune.plan.decide import check_before_launch
from nbfinetune.plan.plan import Plan
from nbfinetune.prepare.run import prepare_run
from nbfinetune.recipe.load import load_recipe
from nbfinetune.runs.files import write_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import request_stop
from nbfinetune.train.checkpoint_policy import CheckpointPolicy
from nbfinetune.train.group import Group
from nbfinetune.train.job import Job


def _train(folder, attempt, group, stop_after):
    from nbfinetune.train.loop import train

    def after_step(policy, step, decide=CheckpointPolicy.after_step):
        if step == stop_after and group.rank == 0:
            request_stop(attempt)
        decide(policy, step)

    with mock.patch.object(CheckpointPolicy, "after_step", after_step), mock.patch.dict(os.environ):
        train(Job.open(folder, attempt, group))


def _serve(pipe, rank, port):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    os.environ.pop("TRITON_INTERPRET", None)
    if sys.modules.get("deepspeed", True) is None:
        del sys.modules["deepspeed"]
    group = Group.join("cpu", timedelta(minutes=5))
    # ZeRO-3 takes the decorators off a class that is first imported inside it, which later runs would need.
    import transformers.models.llama.modeling_llama  # noqa: F401
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    import nbfinetune.train.loop  # noqa: F401

    gc.freeze()
    with contextlib.suppress(EOFError):
        while True:
            folder, attempt, stop_after = pipe.recv()
            try:
                _train(folder, attempt, group, stop_after)
            except Exception:
                pipe.send(traceback.format_exc())
                raise
            unset_hf_deepspeed_config()
            gc.collect()
            pipe.send(None)


class Ranks:
    def __init__(self):
        self._processes, self._pipes = [], []

    def prepare(self, recipe):
        check_before_launch(recipe := load_recipe(recipe))
        write_recipe(folder := RunFolder.create("run"), recipe)
        folder.publish()
        folder.attempt(1).path.mkdir(parents=True)
        with mock.patch("nbfinetune.plan.strategy._has_deepspeed", lambda: tests.training.HAS_DEEPSPEED):
            prepare_run(folder, folder.attempt(1))
        return Run(folder.path)

    def train(self, recipe, stop_after=None):
        return self._attempt(self.prepare(recipe), 1, stop_after)

    def start(self, model, data, **overrides):
        """As tests.training.start, but the run has ended when this returns."""
        return self.train(tests.training.recipe(model, data, **overrides))

    def fork(self, parent, step=None, **changes):
        with (
            mock.patch("nbfinetune.launch.attempt.start_detached"),
            mock.patch.dict(os.environ, NBFINETUNE_TRACKING="off"),
            mock.patch("nbfinetune.plan.strategy._has_deepspeed", lambda: tests.training.HAS_DEEPSPEED),
        ):
            folder = RunFolder(parent.fork(step, **changes).folder)
            prepare_run(folder, folder.attempt(1))
        return self._attempt(Run(folder.path), 1, None)

    def resume(self, run):
        return self._attempt(run, len(RunFolder(run.folder).attempts()) + 1, None)

    def _attempt(self, run, number, stop_after):
        attempt = (folder := RunFolder(run.folder)).attempt(number)
        attempt.path.mkdir(exist_ok=True)
        if Plan.of(folder).world_size == 1:
            _train(folder, attempt, Group.join("cpu", timedelta(0)), stop_after)
        else:
            self._on_two_ranks(folder, attempt, stop_after)
        state = "stopped" if attempt.stop_request.exists() else "finished"
        write_json(attempt.exit, {"state": state, "error": None, "traceback": None, "bad_input": False})
        return Run(folder.path)

    def _on_two_ranks(self, *job):
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send(job)
        waiting = list(self._pipes)
        try:
            while waiting:
                waiting.remove(pipe := multiprocessing.connection.wait(waiting)[0])
                assert (error := pipe.recv()) is None, error
        except BaseException:
            self.close()
            raise

    def _start(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        context = multiprocessing.get_context("spawn")
        for rank in range(2):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_serve, args=(theirs, rank, port)))
            self._processes[-1].start()
            theirs.close()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []
