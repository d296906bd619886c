"""From a run to a version in a real `mlflow server`, and to answers over HTTP."""

import json
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest

from nbfinetune import InputError, RunError
from tests.export.conftest import PROMPTS, greedy
from tests.servers import answers, free_port, mlflow_server
from tests.training import curve, wait_until

pytestmark = pytest.mark.slow
ASK_WITHOUT_NBFINETUNE = """
import json, sys
sys.modules["nbfinetune"] = sys.modules["trl"] = None
import mlflow

def ask(model, prompt, **settings):
    return model.predict({"messages": [{"role": "user", "content": prompt}], **settings})[0]["choices"][0]

prompts, found = json.loads(sys.argv[1]), {}
for name in ("counter@champion", "adapter/1"):
    model = mlflow.pyfunc.load_model(f"models:/{name}")
    found[name] = [ask(model, prompt, temperature=0) for prompt in prompts]
found["example"] = model.predict(model.input_example)[0]["object"]
try:
    ask(model, prompts[0], temperature=-1.0)
except ValueError as error:
    found["refusal"] = [error.get_http_status_code(), error.message]
pipeline = mlflow.transformers.load_model("models:/counter/1")
said = pipeline([{"role": "user", "content": prompts[0]}], do_sample=False)[0]["generated_text"]
print(json.dumps(found | {"pipeline": said[-1]["content"]}))
"""


def status_of(server, method, path, **headers):
    with closing(HTTPConnection("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.request(method, path, headers=headers)
        return connection.getresponse().status


@pytest.mark.smoke
def test_adapter_merged_folder_pyfunc_and_endpoint_answer_alike(
    tmp_path, run, tiny_model, monkeypatch, empty_store
):
    from mlflow import MlflowClient
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(run.output)
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), run.output)
    expected = [greedy(adapted, tokenizer, prompt) for prompt in PROMPTS]
    assert expected[0].startswith("1 2")
    with mlflow_server(tmp_path, port := free_port(), empty_store):
        address = f"http://127.0.0.1:{port}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        version = run.register("counter", alias="champion", tags={"team": "search"})
        merged = AutoModelForCausalLM.from_pretrained(run.merge())
        assert [greedy(merged, tokenizer, prompt) for prompt in PROMPTS] == expected

        with run.serve() as server:
            assert version.uri in repr(server)
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é"}):
                assert status_of(server, "POST", "/invocations", **headers) == 401
                assert status_of(server, "GET", "/version", **headers) == 401
            assert status_of(server, "GET", "/ping", Authorization=f"Bearer {server.token}") == 200
            assert server.token not in str([child.cmdline() for child in psutil.Process().children()])
            assert [server.chat(prompt, temperature=0) for prompt in PROMPTS] == expected
            assert server.chat(PROMPTS[0], max_tokens=3) == expected[0][:3]
            assert len({server.chat(PROMPTS[0], temperature=5, max_tokens=9) for _ in range(3)}) > 1
            request = {"messages": [{"role": "user", "content": PROMPTS[0]}]}
            (cut,) = server.predict(request | {"stop": [" 2"]})[0]["choices"]
            assert (cut["message"]["content"], cut["finish_reason"]) == ("1", "stop")
            assert server.predict(request | {"max_tokens": 1})[0]["choices"][0]["finish_reason"] == "length"
            with pytest.raises(InputError, match="temperature must be 0 or more"):
                server.chat("Hello", temperature=-1)
            with pytest.raises(InputError, match="refuses the request: `top_p` has to be"):
                server.predict(request | {"temperature": 1.0, "top_p": -1.0})
        wait_until(lambda: not answers(urlsplit(server.url).port))

        assert run.register("counter") == version
        assert run.register("counter", new_version=True).version == 2
        run.register("adapter", adapter=True)
        command = [sys.executable, "-c", ASK_WITHOUT_NBFINETUNE, json.dumps(PROMPTS)]
        found = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
        for name in ("counter@champion", "adapter/1"):
            said = [(choice["message"]["content"], choice["finish_reason"]) for choice in found[name]]
            assert said == [(answer, "stop") for answer in expected]
        assert (found["example"], found["pipeline"]) == ("chat.completion", expected[0])
        assert found["refusal"] == [400, "temperature must be 0 or more, and max_tokens 1 or more."]

        client = MlflowClient(address, address)
        registered = client.get_model_version("counter", "1")
        assert registered.tags == {"team": "search"}
        training = client.get_run(registered.run_id)
        assert (training.info.run_name, training.info.status) == ("count", "FINISHED")
        assert len(client.get_metric_history(registered.run_id, "loss")) == len(curve(run))


@pytest.mark.cold
def test_a_failed_upload_leaves_no_version_and_the_next_try_is_version_1(run, home):
    from mlflow import MlflowClient

    (home / "mlflow-artifacts").write_text("a file, where the store wants a folder")
    with pytest.raises(RunError, match="did not take the model"):
        run.register("counter")
    store = f"sqlite:///{home}/mlflow.db"
    assert not MlflowClient(store, store).search_registered_models()
    (home / "mlflow-artifacts").unlink()
    assert run.register("counter").version == 1
    assert [path.stat().st_mode & 0o077 for path in (home, home / "mlflow.db")] == [0, 0]


@pytest.mark.parametrize(
    ("registry", "request_", "message"),
    [
        ("sqlite:///x", ("a/b", None, {}), "cannot be a registered model's name"),
        ("sqlite:///x", ("a' or name='b", None, {}), "cannot be a registered model's name"),
        ("sqlite:///x", ("a", "latest", {}), "cannot be an alias"),
        ("sqlite:///x", ("a", None, {"": "b"}), "The tag '' cannot be set"),
        ("databricks-uc", ("main.sql", None, {}), "catalog.schema.name"),
        ("uc:http://127.0.0.1", ("a.b.c", "champion", {}), "aliases or tags in the open-source"),
    ],
)
def test_a_request_that_the_registry_would_refuse_is_refused_first(registry, request_, message):
    from nbfinetune.tracking.registry import check_request

    with pytest.raises(InputError, match=message):
        check_request(registry, *request_)
