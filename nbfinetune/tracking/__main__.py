"""python -m nbfinetune.tracking RUN_FOLDER: the one process that sends a run's events to MLflow."""

import os
import sys
import time
from pathlib import Path

from nbfinetune.runs.files import hold_lock, read_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import status_of
from nbfinetune.secrets import redact_output
from nbfinetune.system import free_host_memory

_LITTLE_MEMORY = 2.5 * 2**30  # as on Binder: training needs all of it, so MLflow gets the run afterwards

if __name__ == "__main__":
    redact_output()
    folder = RunFolder(Path(sys.argv[1]))
    hold_lock(folder.tracking_lock)
    # MLflow takes 200 MB, which the many runs in a sweep's queue must not each hold.
    while folder.sweep.exists() and not (status_of(folder).ended or folder.attempts()[-1].events.exists()):
        time.sleep(1)
    if free_host_memory() < _LITTLE_MEMORY:
        while folder.info.exists() and not status_of(folder).ended:
            time.sleep(0.5)
    if (read_json(folder.tracking) or {}).get("attempts_logged") != len(folder.attempts()):
        os.nice(5)  # on a small machine training comes first
        # We retry ourselves. MLflow's own retries would hide for minutes that the server is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        from nbfinetune.tracking.follow import follow
        from nbfinetune.tracking.store import Tracking

        follow(Tracking(folder))
