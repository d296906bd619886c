"""For `doctor`: whether the MLflow store that a new run would use answers."""

import os

from mlflow import MlflowClient

from nbfinetune.secrets import redact
from nbfinetune.tracking.store import default_uri


def trouble() -> str | None:
    os.environ |= {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
    try:
        MlflowClient(default_uri()).search_experiments(max_results=1)
    except Exception as error:
        return redact(str(error)).strip().partition("\n")[0][:200]
    return None
