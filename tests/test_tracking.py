"""A real `mlflow server`, which is down while the run trains."""

import pytest

from tests.servers import free_port, mlflow_server
from tests.training import curve, start

pytestmark = pytest.mark.slow


@pytest.mark.cold
def test_a_server_that_was_down_gets_each_metric_once_and_its_password_is_stored_nowhere(
    tmp_path, home, tiny_model, chats, monkeypatch, capsys, empty_store
):
    from mlflow import MlflowClient

    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:planted-password@127.0.0.1:{port}")
    run = start(tiny_model, chats, "tracked", data__eval=4).wait()
    assert run.status == "finished"
    assert "MLflow does not have all of tracked yet" in capsys.readouterr().err

    with mlflow_server(tmp_path, port, empty_store):
        run.wait().wait()
        client = MlflowClient()
        (logged,) = client.search_runs([client.get_experiment_by_name("nbfinetune").experiment_id])
        assert (logged.info.run_name, logged.info.status) == ("tracked", "FINISHED")
        for key in ("loss", "eval_loss"):
            points = sorted(
                (point.step, point.value) for point in client.get_metric_history(logged.info.run_id, key)
            )
            assert points == sorted(curve(run, key).items())
    assert not (home / "mlflow.db").exists()
    assert not [
        path for path in home.rglob("*") if path.is_file() and b"planted-password" in path.read_bytes()
    ]
