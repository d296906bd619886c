"""Copies a run's parameters and metrics to MLflow, where the latest value at each step is the run's."""

import json
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

from mlflow.entities import Metric, Param

from nbfinetune.plan.plan import Plan
from nbfinetune.runs.events import History, read_events
from nbfinetune.runs.status import status_of
from nbfinetune.secrets import masked, redact
from nbfinetune.tracking.store import Tracking

_METRICS_PER_CALL = 1000  # MLflow's limits
_PARAMETER_LENGTH = 6000
_MLFLOW_STATUS = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_FROM_PLAN = {
    "engine",
    "precision",
    "world_size",
    "global_batch",
    "max_steps",
    "learning_rate",
    "model_commit",
}


def _flat(keys: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in keys.items():
        if isinstance(value, dict) and value and all(name.isidentifier() for name in value):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


class Follower:
    def __init__(self, tracking: Tracking) -> None:
        self._tracking, self._folder = tracking, tracking.folder
        self._client, self._run_id = tracking.connect()
        self._history = History(self._folder)
        logged = self._client.get_run(self._run_id)
        self._parameters = set(logged.data.params)
        self._running = logged.info.status == "RUNNING"
        # What MLflow has is asked of MLflow itself, so a reply that was lost cannot double a point.
        self._values: dict[str, dict[int, float]] = {}  # the latest, by key and step
        self._newest = 0  # of the points' timestamps
        for key in logged.data.metrics:
            points = self._client.get_metric_history(self._run_id, key)
            self._remember(sorted(points, key=lambda point: point.timestamp))
        self._unsent = set(self._history.rows)

    def send(self) -> bool:
        """Sends what is new. Returns whether the run has ended, and MLflow has all of it."""
        attempts = len(self._folder.attempts())
        status = status_of(self._folder)  # before the events, so that the last ones are not missed
        self._unsent |= {event["step"] for event in self._history.update() if event.get("kind") == "metrics"}
        self._send_parameters()
        self._send_metrics()
        if status.ended:
            self._void_dropped_metrics()
            self._client.set_terminated(self._run_id, _MLFLOW_STATUS[status.state])
            self._tracking.save(attempts_logged=attempts, error=None)
        elif not self._running:
            self._client.update_run(self._run_id, "RUNNING")
            self._running = True
        return status.ended

    def _send_parameters(self) -> None:
        if self._parameters & {"plan.engine", "function"}:
            return
        if function := self._folder.function():
            keys = {"function": function.name, "compute": function.compute.model_dump(mode="json")}
        else:
            keys = self._folder.recipe().model_dump(mode="json")
        values = dict(_flat(masked(keys)))
        if plan := Plan.read(self._folder):
            decided = plan.model_dump(include=_FROM_PLAN) | {"data_fingerprint": plan.data["fingerprint"]}
            values |= _flat(decided, "plan.")
        new = [
            Param(key, redact(value if isinstance(value, str) else json.dumps(value))[:_PARAMETER_LENGTH])
            for key, value in values.items()
            if key not in self._parameters and value is not None
        ]
        if new:
            self._client.log_batch(self._run_id, params=new)
            self._parameters |= {parameter.key for parameter in new}

    def _send_metrics(self) -> None:
        rows = self._history.rows
        self._log(
            (key, step, math.nan if value is None else value, rows[step]["time"])
            for step in sorted(self._unsent & rows.keys())
            for key, value in rows[step].items()
            if key not in ("step", "time") and isinstance(value, int | float | None)
        )
        self._unsent.clear()

    def _void_dropped_metrics(self) -> None:
        """Those that an attempt logged past its checkpoint, and that no later one has logged again.

        They are found in the events, since MLflow's run also holds scores, and whatever its user has added.
        """
        if len(self._folder.attempts()) > 1:
            events, _ = read_events(self._folder, {}, most_samples=1)
            logged = {(e["step"], key) for e in events if e.get("kind") == "metrics" for key in e}
            dropped = (point for point in logged if point[1] not in self._history.rows.get(point[0], {}))
            self._log((key, step, math.nan, time.time()) for step, key in sorted(dropped))

    def _log(self, points: Iterable[tuple[str, int, float, float]]) -> None:
        """Of these keys, steps, values and times, the values that MLflow lacks. NaN stands for none.

        A point cannot be deleted, so a later one replaces it: later than any, since nodes' clocks differ.
        """
        new = []
        for key, step, value, seconds in points:
            known = self._values.get(key, {})
            before, timestamp = known.get(step, math.nan), int(seconds * 1000)
            if value != before and not (math.isnan(value) and math.isnan(before)):
                timestamp = max(timestamp, self._newest + 1) if step in known else timestamp
                new.append(Metric(key, value, timestamp, step))
        for start in range(0, len(new), _METRICS_PER_CALL):
            batch = new[start : start + _METRICS_PER_CALL]
            self._client.log_batch(self._run_id, metrics=batch)
            self._remember(batch)

    def _remember(self, points: list[Metric]) -> None:
        for point in points:
            self._values.setdefault(point.key, {})[point.step] = point.value
            self._newest = max(self._newest, point.timestamp)


def follow(tracking: Tracking) -> None:
    """Until the run ends. While MLflow is down the events just wait in the run's folder."""
    folder, follower, pause = tracking.folder, None, 1.0
    while folder.info.exists() and tracking.state.get("attempts_logged") != len(folder.attempts()):
        ended = status_of(folder).ended
        try:
            follower = follower or Follower(tracking)
            if follower.send():
                continue
            if tracking.state.get("error"):
                tracking.save(error=None)
            pause = 1.0
        except Exception as error:
            tracking.save(error=redact(str(error)).strip()[:300], error_time=time.time())
            if ended:
                return
            follower, pause = None, min(pause * 2, 30)
        resume_at = time.monotonic() + pause
        while time.monotonic() < resume_at and not status_of(folder).ended:
            time.sleep(0.25)
