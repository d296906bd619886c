"""What a run's MLflow run holds: in a real SQLite store, and on a mock Databricks server."""

import math
import time

import pytest

from nbfinetune import InputError
from nbfinetune.recipe.load import dump_yaml
from nbfinetune.runs.files import write_json
from tests.export.conftest import stand_in
from tests.notebook.written_run import WrittenRun

COMPUTE = {"env": {"SITE_LOGIN": "planted-1", "B": "$planted_2"}, "setup": "login --with planted-3"}


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """One for all: making its tables takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


def follower_of(run):
    from nbfinetune.tracking.follow import Follower
    from nbfinetune.tracking.store import Tracking

    return Follower(Tracking(run.folder))


def connect(run):
    from nbfinetune.tracking.store import Tracking

    return Tracking(run.folder).connect()


def with_recipe(name, **keys):
    run = WrittenRun(name)
    run.folder.recipe_file.write_text(dump_yaml({"model": "org/model", "data": "org/data", **keys}))
    return run


@pytest.mark.parametrize("same_follower", [True, False])
def test_after_a_resume_the_latest_value_at_each_step_is_the_runs(store, monkeypatch, same_follower):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    run = with_recipe("resumed")
    follower, (client, run_id) = follower_of(run), connect(run)

    def log(losses):
        for step, loss in losses.items():
            run.log.write("metrics", step=step, loss=loss)

    def points(key):
        found = sorted(client.get_metric_history(run_id, key), key=lambda point: point.timestamp)
        return [(point.step, None if math.isnan(point.value) else point.value) for point in found]

    ahead = time.time() + 3600  # the first attempt's node has a clock that is fast
    for step in range(1, 7):
        run.log.write("metrics", step=step, loss=0.51, time=ahead)
    run.log.write("metrics", step=4, eval_loss=0.6)
    client.log_metric(run_id, "the users own", 1.0, step=6)
    follower.send()
    run.end("failed", "killed")

    run.begin(2)
    log({3: 0.51, 4: 5.82, 5: math.nan})
    run.end("stopped")
    (follower if same_follower else follower_of(run)).send()
    assert dict(points("loss")) == {1: 0.51, 2: 0.51, 3: 0.51, 4: 5.82, 5: None, 6: None}
    assert (dict(points("eval_loss")), points("the users own")) == ({4: None}, [(6, 1.0)])

    run.begin(4)
    log({5: 0.51, 6: 0.25})
    run.end()
    for _ in range(2):
        follower_of(run).send()
    assert dict(points("loss")) == {1: 0.51, 2: 0.51, 3: 0.51, 4: 5.82, 5: 0.51, 6: 0.25}
    assert sorted(step for step, _ in points("loss")) == [1, 2, 3, 4, 4, 5, 5, 5, 6, 6, 6]
    assert client.get_run(run_id).data.metrics["loss"] == 0.25


@pytest.mark.parametrize("own_code", [False, True])
def test_mlflow_gets_the_names_in_env_and_no_value_of_env_or_setup(store, monkeypatch, own_code):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    run = with_recipe("private", compute=COMPUTE)
    if own_code:
        write_json(run.folder.function_file, {"name": "work", "compute": COMPUTE})
    run.end()
    follower_of(run).send()
    client, run_id = connect(run)
    logged = client.get_run(run_id).data
    assert "planted" not in str(logged.to_dictionary())
    assert (logged.params["compute.env.SITE_LOGIN"], logged.params["compute.nodes"]) == ("***", "1")


class Workspace:
    """As Databricks answers: an experiment's name is a path, in a folder that exists."""

    def __init__(self, user):
        self.user, self.created = user, []

    def answer(self, method, path, fields):
        match path.removeprefix("/api/2.0/"):
            case "preview/scim/v2/Me" if self.user:
                return 200, {"userName": self.user}
            case "mlflow/experiments/get-by-name":
                return 404, {"error_code": "RESOURCE_DOES_NOT_EXIST", "message": "Node not found."}
            case "mlflow/experiments/create" if fields["name"].startswith("/"):
                self.created.append(fields["name"])
                return 200, {"experiment_id": "7"}
            case "mlflow/experiments/create":
                message = "An experiment name must be an absolute path within the Databricks workspace"
                return 400, {"error_code": "INVALID_PARAMETER_VALUE", "message": message}
            case "mlflow/runs/search":
                return 200, {}
            case "mlflow/runs/create":
                return 200, {"run": {"info": {"run_id": "r1", "experiment_id": "7"}}}
        return 403, {"error_code": "PERMISSION_DENIED", "message": path}


@pytest.mark.parametrize(
    ("user", "given", "expected"),
    [
        ("ada@example.org", "", "/Users/ada@example.org/nbfinetune"),
        ("ada@example.org", "sql", "/Users/ada@example.org/sql"),
        (None, "/Shared/sql", "/Shared/sql"),
        (None, "", None),
    ],
)
def test_on_databricks_the_experiment_is_in_the_users_own_folder(monkeypatch, user, given, expected):
    workspace, run = Workspace(user), with_recipe("sql")
    run.end()
    with stand_in(workspace.answer) as address:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", given)
        monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")  # which could look for other logins
        monkeypatch.setenv("DATABRICKS_HOST", address)
        monkeypatch.setenv("DATABRICKS_TOKEN", "for-the-mock")
        if expected:
            assert (connect(run)[1], workspace.created) == ("r1", [expected])
        else:
            with pytest.raises(InputError, match="set MLFLOW_EXPERIMENT_NAME to a path"):
                connect(run)
