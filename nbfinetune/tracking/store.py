"""Which MLflow store a run belongs to, and its MLflow run there."""

import os
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.utils.databricks_utils import get_databricks_host_creds
from mlflow.utils.rest_utils import http_request
from mlflow.utils.uri import is_databricks_uri

from nbfinetune.errors import InputError
from nbfinetune.runs.files import read_json, write_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.home import home, private_folder
from nbfinetune.secrets import redact

_RUN_TAG = "nbfinetune.run"


def _embedded_uri() -> str:
    return f"sqlite:///{home() / 'mlflow.db'}"


def default_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or _embedded_uri()


def _create_embedded_store() -> None:
    """Under another name first: MLflow cannot open a store whose making was cut short."""
    store, draft = home() / "mlflow.db", home() / ".mlflow.db.partial"
    if store.exists():
        return
    for left in home().glob(f"{draft.name}*"):
        left.unlink()
    draft.touch(mode=0o600)  # SQLite gives its journals the same
    MlflowClient(f"sqlite:///{draft}").search_experiments(max_results=1)
    draft.rename(store)


def _experiment_name(uri: str) -> str:
    """On Databricks it is a path in the workspace. The user's own folder there is private; /Shared is not."""
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "nbfinetune"
    if name.startswith("/") or not is_databricks_uri(uri):
        return name
    answer = http_request(get_databricks_host_creds(uri), "/api/2.0/preview/scim/v2/Me", "GET")
    if not (user := answer.ok and answer.json().get("userName")):
        raise InputError(
            f"Databricks does not say who is logged in (HTTP {answer.status_code}). Check the login, or set "
            f"MLFLOW_EXPERIMENT_NAME to a path in the workspace, such as /Users/you@example.org/{name}."
        )
    return f"/Users/{user}/{name}"


class Tracking:
    """A run's mlflow.json. Only the holder of the run's tracking lock may make one of these."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.state: dict[str, Any] = read_json(folder.tracking) or {}
        self.uri = self._uri()

    def _uri(self) -> str:
        """The store that the run began with. Its password is never stored: the environment gives it."""
        given = default_uri()
        if "run_id" not in self.state or redact(given) == self.state["tracking_uri"]:
            return given
        stored = self.state["tracking_uri"]
        if "***" in stored:
            raise InputError(
                f"This run is tracked at {stored}. Set MLFLOW_TRACKING_URI to that, with its password."
            )
        return stored

    def save(self, **changes: Any) -> None:
        self.state |= changes
        write_json(self.folder.tracking, self.state)

    def connect(self) -> tuple[MlflowClient, str]:
        """The client, and the id of the run's MLflow run, which is made on first use."""
        private_folder("runs")  # and so the home, if this run's folder is elsewhere
        # Two first uses at once would both create the tables, or the experiment.
        with FileLock(home() / "mlflow.lock"):
            if self.uri == _embedded_uri():
                _create_embedded_store()
            client = MlflowClient(self.uri, os.environ.get("MLFLOW_REGISTRY_URI") or self.uri)
            if "run_id" not in self.state:
                self.save(tracking_uri=redact(self.uri), run_id=self._find_or_create_run(client))
        return client, self.state["run_id"]

    def _find_or_create_run(self, client: MlflowClient) -> str:
        experiment = self._experiment(client)
        created = read_json(self.folder.info)["created"]
        # An earlier try may have made the run and lost the reply.
        key = f"{self.folder.name}@{created!r}"
        if found := client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{key}'", max_results=1):
            return found[0].info.run_id
        tags = {_RUN_TAG: key, "nbfinetune.folder": str(self.folder.path)}
        return client.create_run(experiment, int(created * 1000), tags, self.folder.name).info.run_id

    def _experiment(self, client: MlflowClient) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = _experiment_name(self.uri)
        if experiment := client.get_experiment_by_name(name):
            if experiment.lifecycle_stage == "deleted":
                raise InputError(
                    f"The MLflow experiment {name} is deleted. Restore it, or set MLFLOW_EXPERIMENT_NAME."
                )
            return experiment.experiment_id
        # With no server to choose a place, MLflow would put artifacts in the current folder.
        artifacts = private_folder("mlflow-artifacts").as_uri() if self.uri.startswith("sqlite:") else None
        try:
            return client.create_experiment(name, artifacts)
        except MlflowException:
            if experiment := client.get_experiment_by_name(name):  # another machine was quicker
                return experiment.experiment_id
            raise
