"""python -m nbfinetune.supervisor.team (RUN_FOLDER ATTEMPT LOCK)...: supervises runs that share one process.

They are LoRA runs of a sweep on one device. This process holds each attempt's lock until that run ends, and
tells the worker whose turn it is. Between its turns a run is only a checkpoint. So it can be stopped at once,
and if the worker fails, only the run whose turn it was fails with it.
"""

import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nbfinetune.errors import InputError
from nbfinetune.plan.hardware.placement import Gpu, place, visible_gpus
from nbfinetune.plan.plan import Plan
from nbfinetune.runs.checkpoints import prune
from nbfinetune.runs.disk import blaming_the_disk, reserve
from nbfinetune.runs.events import EventLog
from nbfinetune.runs.failure import Failure
from nbfinetune.runs.files import read_json, write_json
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.halving import Halving, eval_costs
from nbfinetune.runs.pulse import Patience
from nbfinetune.runs.status import State, record_end, request_stop
from nbfinetune.runs.sweeps import WAITING
from nbfinetune.supervisor.devices import Sampler, gpus_for
from nbfinetune.supervisor.hangs import HangWatch
from nbfinetune.supervisor.nodes import Node
from nbfinetune.supervisor.processes import module_command, start_detached
from nbfinetune.supervisor.turn import has_turn
from nbfinetune.supervisor.workers import Worker, environment_for, rank_defaults


@dataclass(eq=False)
class _Run:
    folder: RunFolder
    attempt: Attempt
    lock: int
    turns: int = 0


class Team:
    def __init__(self, runs: list[_Run], mailbox: Path) -> None:
        self._runs, self._order, self._reply = runs, mailbox / "order.json", mailbox / "reply.json"
        self._worker: Worker | None = None
        self._gpus: list[Gpu] = []

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._stop_all)
        try:
            self._claim()
            for run in self._each():
                self._prepare(run)
            while self._runs:
                self._round()
        except Exception as error:
            for run in self._each():
                self._end(run, "failed", Failure.of(error))
        finally:
            self._dismiss_worker()

    def _stop_all(self, *_: object) -> None:
        for run in self._runs:
            request_stop(run.attempt)

    def _each(self, runs: list[_Run] | None = None) -> Iterator[_Run]:
        """Those that have not ended when their time comes. By default of all the runs."""
        return filter(self._runs.__contains__, list(self._runs if runs is None else runs))

    def _claim(self) -> None:
        for run in self._runs:
            EventLog(run.attempt.preparation).phase(WAITING)
        while self._runs and not (has_turn(self._runs[0].folder) and self._has_device(self._runs[0])):
            time.sleep(0.5)
            self._stop_waiting_runs()
        self._sampler = Sampler(self._gpus, Node())
        claim = {"host": socket.gethostname(), "pid": os.getpid(), "gpus": [gpu.index for gpu in self._gpus]}
        for run in self._runs:
            reserve(run.attempt.reserve)
            write_json(run.attempt.claim, claim)

    def _has_device(self, run: _Run) -> bool:
        if read_json(run.attempt.start)["device"] == "cpu":
            return True
        compute = run.folder.recipe().compute
        if not (placement := place(compute, visible_gpus())).on_gpu:
            raise InputError("This run needs a GPU, and this machine does not have one.")
        self._gpus = gpus_for(compute, placement)
        return bool(self._gpus)

    def _prepare(self, run: _Run) -> None:
        if self._work(run, "prepare") is None:
            return
        if Plan.of(run.folder).engine != "unsloth":
            return EventLog(run.attempt.preparation).phase(WAITING)
        # Unsloth must be the first import of a process, so the run gets its own, after this team.
        write_json(run.attempt.start, read_json(run.attempt.start) | {"team": None})
        run.attempt.claim.unlink()
        command = module_command("nbfinetune.supervisor", run.folder.path, run.attempt.number)
        start_detached(command, run.attempt.log("supervisor"), keep=[run.lock])
        self._release(run)

    def _round(self) -> None:
        """A turn for each run. With halving, that brings those that are furthest behind to an evaluation."""
        halvings = {run: halving for run in self._runs if (halving := Halving.of(run.folder))}
        counts = {run: len(eval_costs(run.folder)) for run in halvings}
        due = [run for run in self._runs if counts.get(run, 0) <= min(counts.values(), default=0)]
        for run in self._each(due):
            if (reply := self._work(run, "rank-0")) and reply["state"]:
                self._end(run, reply["state"])
            run.turns += 1
        for run in self._each(due):
            if run in halvings and halvings[run].stops(run.attempt, EventLog(run.attempt.events)):
                self._end(run, "stopped")

    def _work(self, run: _Run, process: str) -> dict | None:
        """Has the worker do what `prepare` or `rank-0` would. None if the run has ended instead."""
        self._stop_waiting_runs()
        if run not in self._runs:
            return None
        folder, attempt = run.folder, run.attempt
        if self._worker is None:
            command = module_command("nbfinetune.process.shared", self._order, self._reply)
            self._worker = Worker(
                process, attempt, command, rank_defaults(folder, 1) | environment_for(self._gpus)
            )
        worker, log, sampled = self._worker, EventLog(attempt.node_events(0)), time.monotonic()
        worker.name, worker.attempt = process, attempt
        hangs = (
            HangWatch(attempt, Patience.of(folder.recipe()), 1, [worker], log)
            if process != "prepare"
            else None
        )
        self._reply.unlink(missing_ok=True)
        order = {
            "run": str(folder.path),
            "attempt": attempt.number,
            "process": process,
            "is_later": run.turns > 0,
        }
        write_json(self._order, order)
        worker.go()
        while (reply := read_json(self._reply)) is None:
            request = read_json(attempt.stop_request)
            is_cut = request and (request["force"] or not attempt.events.exists())
            has_ended = worker.done
            failure = worker.failure() if has_ended else hangs.look() if hangs else None
            if is_cut or failure or has_ended:
                self._dismiss_worker()
                self._end(run, "stopped" if is_cut else "failed", None if is_cut else failure)
                return None
            self._stop_waiting_runs(but=run)
            if time.monotonic() - sampled > 1:
                sampled = time.monotonic()
                log.write("hardware", **self._sampler.sample([worker.process.pid]))
            time.sleep(0.05)
        return reply

    def _stop_waiting_runs(self, but: _Run | None = None) -> None:
        for run in self._each():
            if run is not but and run.attempt.stop_request.exists():
                self._end(run, "stopped")

    def _dismiss_worker(self) -> None:
        if self._worker:
            self._worker.kill()
        self._worker = None

    def _end(self, run: _Run, state: State, failure: Failure | None = None) -> None:
        if len(self._runs) == 1:  # whoever waits for the sweep may want the memory at once
            self._dismiss_worker()
        with suppress(OSError):  # its folder is no reason to fail the others
            if state == "failed":
                failure = blaming_the_disk(failure or Failure("The worker ended early."), run.folder.path)
            run.attempt.reserve.unlink(missing_ok=True)
            prune(run.folder, keep=None)
        with suppress(OSError):
            record_end(run.attempt, state, failure)
        self._release(run)

    def _release(self, run: _Run) -> None:
        self._runs.remove(run)
        os.close(run.lock)


if __name__ == "__main__":
    given = zip(sys.argv[1::3], map(int, sys.argv[2::3]), map(int, sys.argv[3::3]), strict=True)
    team = [_Run(RunFolder(Path(path)), RunFolder(Path(path)).attempt(n), lock) for path, n, lock in given]
    with tempfile.TemporaryDirectory(prefix="nbfinetune-") as scratch:
        Team(team, Path(scratch)).run()
