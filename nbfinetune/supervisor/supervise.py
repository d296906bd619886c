"""Sees one attempt through: claim devices, prepare, run the ranks, record how it ended."""

import os
import signal
import socket
import time
from collections.abc import Callable

from nbfinetune.errors import InputError
from nbfinetune.plan.hardware import Gpu, place, visible_gpus
from nbfinetune.runs.events import EventLog, read_events
from nbfinetune.runs.failure import Failure
from nbfinetune.runs.files import read_json, write_json
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.status import State, request_stop
from nbfinetune.supervisor.devices import Sampler, claim_gpus
from nbfinetune.supervisor.workers import Worker, first_failure, start_preparation, start_ranks
from nbfinetune.system import usable_cores

_POLL_SECONDS = 0.05


class _Ended(Exception):
    def __init__(self, state: State, failure: Failure | None = None) -> None:
        self.state, self.failure = state, failure


class Supervisor:
    def __init__(self, folder: RunFolder, attempt: Attempt) -> None:
        self._folder, self._attempt = folder, attempt
        self._log = EventLog(attempt.node_events(0))
        self._workers: list[Worker] = []
        self._cursor: dict[str, int] = {}
        self._said: dict[str, dict] = {}  # the latest event of each kind in this attempt

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: request_stop(self._attempt))
        try:
            ended = _Ended(self._train())
        except _Ended as early:
            ended = early
        except Exception as error:
            ended = _Ended("failed", Failure.of(error))
        finally:
            for worker in self._workers:
                worker.kill()
        failure = ended.failure
        write_json(
            self._attempt.exit,
            {
                "state": ended.state,
                "time": time.time(),
                "error": failure and failure.error,
                "traceback": failure and failure.traceback,
                "bad_input": bool(failure and failure.bad_input),
            },
        )

    def _train(self) -> State:
        folder, attempt = self._folder, self._attempt
        start = read_json(attempt.start)
        gpus = self._claim(start["world_size"])
        claim = {"host": socket.gethostname(), "pid": os.getpid(), "gpus": [gpu.index for gpu in gpus]}
        write_json(attempt.claim, claim)
        sampler = Sampler(gpus)

        preparation = start_preparation(folder, attempt, gpus)
        self._workers.append(preparation)
        # With a core to spare, the ranks do their imports while the data is being prepared.
        if usable_cores() <= start["world_size"]:
            self._watch(lambda: preparation.done, sampler)
        ranks = start_ranks(folder, attempt, gpus, start["world_size"])
        self._workers += ranks
        self._watch(lambda: preparation.done, sampler)
        for rank in ranks:
            rank.go()
        self._watch(lambda: all(rank.done for rank in ranks), sampler)
        end = self._latest("end")
        if end is None:
            raise _Ended("failed", Failure("The ranks exited before training had ended."))
        return end["state"]

    def _claim(self, world_size: int) -> list[Gpu]:
        compute = self._folder.recipe().compute
        on_gpu = read_json(self._attempt.start)["device"] == "cuda"
        waiting = False
        while on_gpu:
            placement = place(compute, visible_gpus())
            if not placement.on_gpu or placement.ranks != world_size:
                raise InputError(f"This run needs {world_size} GPU(s), and this machine does not have them.")
            if isinstance(compute.gpus, list):
                claim_gpus(placement)  # named GPUs are taken even if another run is on them
                return placement.candidates
            if gpus := claim_gpus(placement):
                return gpus
            if not waiting:
                waiting = True
                self._log.phase("waiting for a GPU")
                self._log.note("Other runs hold the GPUs. This one starts when they end or are stopped.")
            if self._attempt.stop_request.exists():
                raise _Ended("stopped")
            time.sleep(1)
        return []

    def _watch(self, until: Callable[[], bool], sampler: Sampler) -> None:
        began, next_sample = time.monotonic(), 0.0
        while True:
            reached = until()  # before the look for failures: a worker that failed is done too
            if any(worker.process.poll() for worker in self._workers):
                raise _Ended("failed", first_failure(self._workers))
            if reached:
                return
            # Once training has begun the ranks stop themselves, after a checkpoint.
            request = read_json(self._attempt.stop_request)
            if request and (request["force"] or not self._latest("start")):
                raise _Ended("stopped")
            if (now := time.monotonic()) >= next_sample:
                # Each second at first, each half minute in a run of days.
                next_sample = now + min(max((now - began) / 1000, 1), 30)
                pids = [worker.process.pid for worker in self._workers if not worker.done]
                self._log.write("hardware", **sampler.sample(pids))
            time.sleep(_POLL_SECONDS)

    def _latest(self, kind: str) -> dict | None:
        events, self._cursor = read_events(self._folder, self._cursor)
        self._said |= {event["kind"]: event for event in events if event["attempt"] == self._attempt.number}
        return self._said.get(kind)
