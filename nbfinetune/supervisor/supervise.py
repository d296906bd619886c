"""Sees one attempt through on one node: claim devices, prepare, run the ranks, record how it ended.

Of several nodes, the first prepares and records. The others run their ranks and tell it of a failure.
"""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from nbfinetune.errors import InputError
from nbfinetune.plan.hardware.placement import Gpu, check_driver, place, visible_gpus
from nbfinetune.plan.plan import STAGED_MODEL, Plan
from nbfinetune.runs.checkpoints import prune
from nbfinetune.runs.disk import blaming_the_disk, reserve
from nbfinetune.runs.events import EventLog, read_events
from nbfinetune.runs.failure import Failure
from nbfinetune.runs.files import read_json, write_json
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.pulse import Patience
from nbfinetune.runs.status import State, record_end, request_stop
from nbfinetune.supervisor.devices import Sampler, gpus_for
from nbfinetune.supervisor.hangs import HangWatch
from nbfinetune.supervisor.nodes import Node, listen
from nbfinetune.supervisor.staging import Stage
from nbfinetune.supervisor.turn import wait_for_turn
from nbfinetune.supervisor.workers import Ranks, Worker, first_failure, start_preparation
from nbfinetune.system import usable_cores

_ECHO_SECONDS = 3  # how long another node is given to say that the failure began there


class _Ended(Exception):
    def __init__(self, state: State, failure: Failure | None = None) -> None:
        self.state, self.failure = state, failure


class Supervisor:
    def __init__(self, folder: RunFolder, attempt: Attempt, node: Node) -> None:
        self._folder, self._attempt, self._node = folder, attempt, node
        self._own_code = folder.function_file.exists()
        self._log = EventLog(attempt.node_events(node.index))
        self._workers: list[Worker] = []
        self._cleanup = ExitStack()
        self._hangs: HangWatch | None = None
        self._cursor: dict[str, int] = {}
        self._said: dict[str, dict] = {}  # the latest event of each kind in this attempt
        self._signals: set[int] = set()  # from Slurm
        self._began, self._next_sample = time.monotonic(), 0.0
        self._pause = 0.5 if node.name else 0.05  # a cluster's file server has many to serve

    def run(self) -> int:
        """Returns the exit status, which Slurm takes for the job's."""
        if self._node.name:
            for number in (signal.SIGTERM, signal.SIGUSR1):
                signal.signal(number, lambda caught, _: self._signals.add(caught))
        else:
            signal.signal(signal.SIGTERM, lambda *_: request_stop(self._attempt))
        with self._cleanup:
            try:
                ended = _Ended(self._train())
            except _Ended as early:
                ended = early
            except Exception as error:
                ended = _Ended("failed", Failure.of(error))
            finally:
                for worker in self._workers:
                    worker.kill()
        return self._report(ended) if self._node.index else self._record(ended)

    def _report(self, ended: _Ended) -> int:
        # With status 0 even so: srun would kill the first node's task before it had recorded the cause.
        if ended.failure:
            ended.failure.write(self._attempt.error(f"node-{self._node.index}"))
        return 0

    def _record(self, ended: _Ended) -> int:
        state, failure = ended.state, ended.failure
        if state == "failed" and self._node.count > 1:
            time.sleep(_ECHO_SECONDS)
            failures = filter(None, [*self._failures_elsewhere(), failure])
            failure = min(failures, key=lambda each: each.time, default=None)
        if state == "failed":
            failure = blaming_the_disk(failure, self._folder.path)
        self._attempt.reserve.unlink(missing_ok=True)
        if state == "failed" and self._node.count == 1:  # on other nodes a rank may still be writing
            with suppress(OSError):
                prune(self._folder, keep=None)
        # SIGTERM reaches every process of the job, so what fails after it is no fault of the run.
        interrupted = (self._signals and state == "stopped") or signal.SIGTERM in self._signals
        if interrupted and state != "finished" and not self._attempt.stop_request.exists():
            self._folder.requeue_request.parent.mkdir(exist_ok=True)
            self._folder.requeue_request.touch()
            return 0
        record_end(self._attempt, state, failure)
        return int(state == "failed")

    def _train(self) -> State:
        folder, attempt, node = self._folder, self._attempt, self._node
        self._compute, start = folder.asked().compute, read_json(attempt.start)
        world_size = start["world_size"]
        if not wait_for_turn(folder, attempt, self._log):
            return "stopped"
        gpus = self._claim(world_size) if start["device"] == "cuda" else []
        self._sampler = Sampler(gpus, node)
        ranks = Ranks(folder, attempt, node, gpus, world_size // node.count)
        if node.index:
            self._watch(attempt.rendezvous.exists)
            self._stage(ranks)
            started = self._start(ranks, None, **read_json(attempt.rendezvous))
        else:
            claim = {"host": socket.gethostname(), "pid": os.getpid(), "gpus": [gpu.index for gpu in gpus]}
            reserve(attempt.reserve)
            write_json(attempt.claim, claim | {"turn": node.turn})
            started = self._lead(ranks, gpus, world_size)
        for rank in started:
            rank.go()
        if not node.index:
            self._hangs = HangWatch(attempt, Patience.of(folder.asked()), world_size, started, self._log)
        self._watch(lambda: all(rank.done for rank in started))
        if node.index:
            return "finished"
        end = self._latest("end")
        if end is None:
            raise _Ended("failed", Failure("The ranks exited before training had ended."))
        return end["state"]

    def _lead(self, ranks: Ranks, gpus: list[Gpu], world_size: int) -> list[Worker]:
        """Prepares the run, opens the rendezvous, and returns this node's ranks, which wait for `go`."""
        self._check_requests()
        preparing = (
            [] if self._own_code else [start_preparation(self._folder, self._attempt, self._node, gpus)]
        )
        self._workers += preparing
        # With a core to spare, the ranks do their imports while the data is being prepared.
        if usable_cores() <= world_size or self._node.name or self._compute.stage:
            self._watch(lambda: all(worker.done for worker in preparing))
        store, address = listen(self._node, world_size)
        with store:
            port = store.getsockname()[1]
            if self._node.count > 1:
                write_json(self._attempt.rendezvous, {"address": address, "port": port})
            self._stage(ranks)
            started = self._start(ranks, store, address, port)
        self._watch(lambda: all(worker.done for worker in preparing))
        return started

    def _start(self, ranks: Ranks, store: socket.socket | None, address: str, port: int) -> list[Worker]:
        started = ranks.start(store, address, port)
        self._workers += started
        return started

    def _stage(self, ranks: Ranks) -> None:
        if not self._compute.stage:
            return
        stage = Stage(self._sample_and_check)
        self._cleanup.callback(stage.remove)
        if not self._node.index:
            EventLog(self._attempt.preparation).phase("staging")  # its writer has ended
        if "model" in self._compute.stage and not self._own_code:
            ranks.env[STAGED_MODEL] = str(stage.model(Plan.of(self._folder).base_dir(self._folder)))
        ranks.python = stage.environment() if "environment" in self._compute.stage else Path(sys.executable)

    def _claim(self, world_size: int) -> list[Gpu]:
        compute, waiting = self._compute, False
        if self._node.name:
            count, given = world_size // self._node.count, visible_gpus()
            if len(given) < count:
                check_driver()
                raise InputError(
                    f"The run needs {count} GPU(s) on each node, and sees {len(given)} on {self._node.name}. "
                    "Check the partition, and that torch is built for its GPUs."
                )
            return given[:count]
        while True:
            placement = place(compute, visible_gpus())
            if not placement.on_gpu or placement.ranks != world_size:
                raise InputError(f"This run needs {world_size} GPU(s), and this machine does not have them.")
            if gpus := gpus_for(compute, placement):
                return gpus
            if not waiting:
                waiting = True
                self._log.phase("waiting for a GPU")
                self._log.note("Other runs hold the GPUs. This one starts when they end or are stopped.")
            if self._attempt.stop_request.exists():
                raise _Ended("stopped")
            time.sleep(1)

    def _watch(self, until: Callable[[], bool]) -> None:
        while True:
            reached = until()  # before the look for failures: a worker that failed is done too
            if any(worker.process.poll() for worker in self._workers):
                raise _Ended("failed", first_failure(self._workers))
            if reached:
                return
            self._check_requests()
            if self._hangs and (hang := self._hangs.look()):
                raise _Ended("failed", hang)
            self._sample()
            time.sleep(self._pause)

    def _check_requests(self) -> None:
        attempt = self._attempt
        if self._node.index:
            if attempt.exit.exists() or self._folder.requeue_request.exists():
                raise _Ended("stopped")
            return
        if self._failures_elsewhere():
            raise _Ended("failed")
        request = read_json(attempt.stop_request)
        if request and (request["force"] or not self._ranks_stop_themselves()):
            raise _Ended("stopped")
        # After the time limit's warning even the first step is awaited: a job must not requeue for ever.
        if signal.SIGTERM in self._signals and not self._ranks_stop_themselves():
            raise _Ended("stopped")
        if self._signals and not attempt.interruption.exists():
            attempt.interruption.touch()
            cause = (
                "is ending the job" if signal.SIGTERM in self._signals else "warns of the job's time limit"
            )
            can_save = not self._own_code or self._ranks_stop_themselves()
            self._log.note(f"Slurm {cause}." + " Saving a checkpoint to go on from." * can_save)

    def _ranks_stop_themselves(self) -> bool:
        """Once training has begun they do, after a checkpoint. The user's code does only in a Trainer."""
        if self._own_code:
            return (self._latest("phase") or {}).get("phase") in ("training", "stopping")
        return bool(self._latest("start"))

    def _failures_elsewhere(self) -> list[Failure]:
        paths = self._attempt.path.glob("node-*.error.json") if self._node.count > 1 else []
        return list(filter(None, map(Failure.read, paths)))

    def _sample(self) -> bool:
        if (now := time.monotonic()) < self._next_sample:
            return False
        # Each second at first, each half minute in a run of days.
        self._next_sample = now + min(max((now - self._began) / 1000, 1), 30)
        pids = [worker.process.pid for worker in self._workers if not worker.done]
        self._log.write("hardware", **self._sampler.sample(pids))
        return True

    def _sample_and_check(self) -> None:
        if self._sample():
            self._check_requests()

    def _latest(self, kind: str) -> dict | None:
        events, self._cursor = read_events(self._folder, self._cursor)
        self._said |= {event["kind"]: event for event in events if event["attempt"] == self._attempt.number}
        return self._said.get(kind)
