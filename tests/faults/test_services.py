"""MLflow or the hub is down, or refuses. The hub is a stand-in on loopback."""

import contextlib
import http.server
import os
import signal
import socket
import threading

import pytest

from nbfinetune import InputError
from tests.faults.runs import in_mlflow
from tests.servers import free_port, mlflow_server
from tests.tiny import put_in_hub_cache
from tests.training import curve, wait_until

pytestmark = pytest.mark.slow


def test_training_waits_for_no_mlflow_server_and_each_metric_arrives_once(
    tmp_path, monkeypatch, faults, empty_store
):
    monkeypatch.delenv("NBFINETUNE_TRACKING")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{(port := free_port())}")
    run = faults.paused()  # it has come this far with no server
    with mlflow_server(tmp_path, port, empty_store) as server:
        wait_until(lambda: "run_id" in (run.folder / "mlflow.json").read_text() and len(in_mlflow(run)) >= 7)
        os.killpg(server.pid, signal.SIGSTOP)  # worse than down: it takes calls, and answers none
        faults.lift()
        wait_until(lambda: run.status == "finished")
        os.killpg(server.pid, signal.SIGCONT)
        run.wait().wait()
        for key in ("loss", "eval_loss"):
            assert in_mlflow(run, key) == sorted(curve(run, key).items())


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 401)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(request, tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        if request.param == "refusing":
            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub))
            threading.Thread(target=server.serve_forever, daemon=True).start()
            stack.callback(server.shutdown)
            port = server.server_port
        elif request.param == "silent":
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        else:
            port = free_port()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "2")
        yield tmp_path / "hub"


@pytest.mark.parametrize(
    ("hub", "model", "said"),
    [
        ("refusing", "org/gated", r"is gated\. Accept its terms.*HF_TOKEN"),
        ("refusing", "org/mispelt", "Check the spelling"),
        ("down", "org/model", "the hub cannot be reached.*give its folder"),
        ("silent", "org/model", "the hub cannot be reached"),
    ],
    indirect=["hub"],
)
def test_a_model_that_cannot_be_had_gives_the_cause_and_the_fix(hub, faults, model, said):
    faults.model = model
    with pytest.raises(InputError, match=said):
        faults.start().wait(timeout=60)


@pytest.mark.parametrize("hub", ["silent"], indirect=True)
def test_a_cached_model_trains_with_no_hub(hub, faults):
    put_in_hub_cache(faults.model, "org/model", hub)
    faults.model = "org/model"
    faults.check_ends_well(faults.start())
