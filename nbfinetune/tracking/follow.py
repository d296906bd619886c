"""Copies a run's parameters and metrics to MLflow, each once."""

import json
import time
from collections.abc import Iterator
from typing import Any

from mlflow.entities import Metric, Param

from nbfinetune.plan.plan import Plan
from nbfinetune.runs.events import History
from nbfinetune.runs.status import status_of
from nbfinetune.secrets import redact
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
        # The cursor is asked of MLflow itself, so a reply that was lost cannot double a point. A metric
        # cannot be deleted either: steps that a resume repeats keep the values they had first.
        self._last_step = {
            key: max(metric.step for metric in self._client.get_metric_history(self._run_id, key))
            for key in logged.data.metrics
        }
        self._unsent = set(self._history.rows)

    def send(self) -> bool:
        """Sends what is new. Returns whether the run has ended, and MLflow has all of it."""
        attempts = len(self._folder.attempts())
        status = status_of(self._folder)  # before the events, so that the last ones are not missed
        self._unsent |= {event["step"] for event in self._history.update() if event.get("kind") == "metrics"}
        self._send_parameters()
        self._send_metrics()
        if status.ended:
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
            values = dict(
                _flat({"function": function.name, "compute": function.compute.model_dump(mode="json")})
            )
        else:
            values = dict(_flat(self._folder.recipe().model_dump(mode="json")))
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
        history, new = self._history, []
        for step in sorted(self._unsent & history.rows.keys()):
            row = history.rows[step]
            for key, value in row.items():
                is_metric = key not in ("step", "time") and isinstance(value, int | float)
                if is_metric and step > self._last_step.get(key, -1):
                    new.append(Metric(key, value, int(row["time"] * 1000), step))
        for start in range(0, len(new), _METRICS_PER_CALL):
            batch = new[start : start + _METRICS_PER_CALL]
            self._client.log_batch(self._run_id, metrics=batch)
            self._last_step |= {metric.key: metric.step for metric in batch}
        self._unsent.clear()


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
