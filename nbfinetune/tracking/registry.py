"""Logs a model into its training's MLflow run, and registers a version."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from nbfinetune.errors import InputError, NbfinetuneError, RunError
from nbfinetune.runs.files import hold_lock, write_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.secrets import redact
from nbfinetune.tracking.follow import Follower
from nbfinetune.tracking.package import Package
from nbfinetune.tracking.store import Tracking

_IDENTITY = "nbfinetune_model"
_UNITY_CATALOG = ("databricks-uc", "uc:")
_EXISTS = ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS")
_USERS_FAULT = ("DOES_NOT_EXIST", "NOT_FOUND", "PERMISSION", "UNAUTH", "INVALID")


def use_stores(tracking: Tracking) -> str:
    """Points MLflow's own functions at the run's stores. Returns the registry's address."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "600")  # a shard of 1 GB on a slow line
    os.environ["MLFLOW_UV_AUTO_DETECT"] = "false"  # the notebook's project is not the model's
    mlflow.set_tracking_uri(tracking.uri)
    return mlflow.get_registry_uri()  # MLFLOW_REGISTRY_URI, or what goes with the tracking store


def check_request(registry: str, name: str, alias: str | None, tags: dict[str, str]) -> None:
    if not name.strip() or name != name.strip() or re.search(r"""[/:@\\'"\n]""", name):
        raise InputError(
            f"{name!r} cannot be a registered model's name. Leave out `/`, `:`, `@`, quotes, backslashes, "
            "and spaces at its ends."
        )
    if registry.startswith(_UNITY_CATALOG) and not re.fullmatch(r"([^\s.?#%]{1,255}\.){3}", f"{name}."):
        raise InputError(f"Unity Catalog needs a name of the form catalog.schema.name, not {name!r}.")
    if registry.startswith("uc:") and (alias or tags):
        raise InputError(
            "MLflow cannot set aliases or tags in the open-source Unity Catalog. Leave them out."
        )
    if alias is not None and not re.fullmatch(r"(?!(latest|v\d+)$)[\w-]{1,255}", alias, re.I):
        raise InputError(
            f"{alias!r} cannot be an alias. Use letters, digits, `_` and `-`; `latest` and `v1` are MLflow's."
        )
    for key, value in tags.items():
        if not re.fullmatch(r"\w[\w. -]{0,249}", key) or len(value) > 5000:
            raise InputError(
                f"The tag {key[:80]!r} cannot be set. A key has up to 250 letters, digits, spaces, `_`, `-` "
                "and `.`, and a value up to 5,000 characters."
            )


def register_model(
    folder: RunFolder,
    package: Package,
    progress: Callable[[str], None],
    name: str,
    alias: str | None,
    tags: dict[str, str],
    new_version: bool,
) -> dict[str, Any]:
    """The package's files are only made once the registry has taken the name."""
    hold_lock(folder.tracking_lock)
    tracking = Tracking(folder)
    registry = use_stores(tracking)
    check_request(registry, name, alias, tags)
    try:
        Follower(tracking).send()
        run_id, client = tracking.state["run_id"], MlflowClient()
        with _reserved(client, name, run_id):
            version = _version(client, run_id, folder, package, name, new_version, progress)
        for key, value in tags.items():
            client.set_model_version_tag(name, version, key, redact(value))
        if alias:
            client.set_registered_model_alias(name, alias, version)
    except NbfinetuneError:
        raise
    except (MlflowException, OSError) as error:
        stores = " and ".join(dict.fromkeys(map(redact, (tracking.uri, registry))))
        raise RunError(f"MLflow at {stores} did not take the model: {error}") from None
    found = {"name": name, "version": int(version), "tracking_uri": redact(tracking.uri)}
    write_json(folder.exports / "registered.json", found := found | {"registry_uri": redact(registry)})
    return found


def _versions(client: Any, name: str) -> list[Any]:
    found, page = [], None
    while True:
        versions = client.search_model_versions(f"name='{name}'", max_results=100, page_token=page)
        found += versions
        if not (page := versions.token):
            return found


def _drop_unfinished(client: Any, name: str, run_id: str) -> None:
    """Unity Catalog makes a version first, and uploads to it afterwards."""
    for version in _versions(client, name):
        if version.run_id == run_id and version.status != "READY":
            client.delete_model_version(name, str(version.version))


@contextlib.contextmanager
def _reserved(client: Any, name: str, run_id: str) -> Iterator[None]:
    """Proves that the name can be used, and leaves nothing under it if the block fails."""
    created = False
    try:
        client.create_registered_model(name)
        created = True
    except MlflowException as error:
        if error.error_code not in _EXISTS:
            if any(word in f"{error.error_code} {error.message.partition(':')[0]}" for word in _USERS_FAULT):
                raise InputError(
                    f"The registry refuses the name {name}: {error.message.rstrip('.')}. Check the name, "
                    "that its catalog and schema exist if it has any, and that you may create models there."
                ) from None
            raise
        _drop_unfinished(client, name, run_id)  # of a try that was killed
    try:
        yield
    except Exception:
        with contextlib.suppress(MlflowException):
            _drop_unfinished(client, name, run_id)
            if created and not _versions(client, name):
                client.delete_registered_model(name)
        raise


def _version(
    client: Any,
    run_id: str,
    folder: RunFolder,
    package: Package,
    name: str,
    new_version: bool,
    progress: Callable[[str], None],
) -> str:
    experiment = client.get_run(run_id).info.experiment_id
    same = client.search_logged_models([experiment], f"tags.{_IDENTITY} = '{package.identity}'")
    logged = [model.model_id for model in same if model.source_run_id == run_id and model.status == "READY"]
    versions = [v for v in _versions(client, name) if any(model in v.source for model in logged)]
    if versions and not new_version:
        latest = max(int(version.version) for version in versions)
        progress(f"These weights are already version {latest} of {name}.")
        return str(latest)
    with _staging(folder) as staging:
        if not logged:
            progress(f"Logging {folder.name} to MLflow.")
            mlflow.set_experiment(experiment_id=experiment)
            options = {"name": "model", "run_id": run_id, "step": package.step, "flavor_name": "pyfunc"}
            # Validating the example would load the whole model.
            options |= {"tags": {_IDENTITY: package.identity}, "validate_serving_input": False}
            logged = [Model.log(None, package, **options).model_id]
        files = None
        if mlflow.get_registry_uri().startswith(_UNITY_CATALOG):
            progress("Uploading to Unity Catalog.")
            package.save_model(files := str(staging / "model"), Model(run_id=run_id, model_id=logged[0]))
        # The public method takes no local files. Unity Catalog's client would then download the logged
        # model and delete what it got, which with a store on this disk is the logged model itself.
        version = client._create_model_version(
            name, f"models:/{logged[0]}", run_id, local_model_path=files, model_id=logged[0]
        )
    return str(version.version)


@contextlib.contextmanager
def _staging(folder: RunFolder) -> Iterator[Path]:
    """MLflow stages a model in a temporary folder. Beside the run, that takes links and not copies."""
    staging = folder.exports / "staging"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    tempfile.tempdir = str(staging)
    try:
        yield staging
    finally:
        tempfile.tempdir = None
        shutil.rmtree(staging, ignore_errors=True)
