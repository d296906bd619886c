"""Logs an evaluation into the run's MLflow run."""

import math
import os
import re
import time
from typing import Any

from mlflow.entities import Metric

from nbfinetune.runs.files import hold_lock
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.secrets import redact
from nbfinetune.tracking.follow import Follower
from nbfinetune.tracking.store import Tracking


def log_scores(
    folder: RunFolder, step: int, report: dict[str, Any], examples: list[dict[str, Any]]
) -> str | None:
    """Returns why not, if it could not."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    hold_lock(folder.tracking_lock)
    now = int(time.time() * 1000)
    metrics = [
        Metric(f"evaluation/{re.sub(r'[^a-zA-Z0-9_-]', '_', name)}/{column}", value, now, step)
        for name, columns in report["scores"].items()
        for column, value in columns.items()
        if math.isfinite(value)
    ]
    try:
        tracking = Tracking(folder)
        Follower(tracking).send()
        client, run_id = tracking.connect()
        client.log_batch(run_id, metrics=metrics)
        client.log_dict(run_id, report | {"examples": examples}, f"evaluation/step-{step}.json")
    except Exception as error:  # whatever went wrong, the scores must still reach the user
        return redact(str(error)).strip()[:300]
    return None
