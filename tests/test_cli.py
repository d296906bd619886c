"""The command line, from a recipe file to a registered model."""

import json
import os
import subprocess
import sys

import pytest

from nbfinetune.recipe.load import parse_keys
from tests.training import cli, waiting_for


@pytest.fixture
def recipe(tmp_path, tiny_model, chats):
    path = tmp_path / "recipe.yaml"
    path.write_text(
        f"model: {tiny_model}\ndata: {chats}\ncompute: {{gpus: 0}}\ntrain:\n  learning_rate: 1e-2\n"
    )
    return path


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.learning_rat=1"], "Did you mean learning_rate?"),
        (["compute.gpus=99"], "compute.gpus: asked for 99"),
        (["data=missing.jsonl"], "missing.jsonl"),
        (["model=./missing"], "not a folder, a run or a hub id"),
        (["max_steps"], "Write KEY=VALUE"),
        (["--name", "../elsewhere"], "cannot be a run's name"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_no_run(recipe, home, arguments, message):
    result = cli("run", recipe, *arguments)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(home.glob("runs/*"))


def test_a_dry_run_prints_a_whole_recipe_and_starts_nothing(recipe, home):
    result = cli("run", recipe, "lora.r=4", "compute.processes=2", "--dry-run")
    keys = parse_keys(result.stdout)
    assert (keys["lora"]["r"], keys["train"]["learning_rate"], keys["train"]["seed"]) == (4, 1e-2, 42)
    assert "2 rank(s) on the CPU" in result.stdout
    assert "-m nbfinetune.supervisor" in result.stdout
    assert not home.exists()


ANSWER_IN_A_NEW_PROCESS = """
import json, mlflow
model = mlflow.pyfunc.load_model("models:/counter/1")
messages = [{"role": "user", "content": "Count to 3, 5."}]
reply = model.predict({"messages": messages, "max_tokens": 30, "temperature": 0})
run = mlflow.get_run(mlflow.MlflowClient().get_model_version("counter", 1).run_id)
losses = [[m.step, m.value] for m in mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")]
message = reply[0]["choices"][0]["message"]
print(json.dumps([message, run.info.run_id, run.info.status, run.data.params, losses]))
"""


@pytest.mark.slow
def test_a_recipe_becomes_a_registered_model_that_answers_as_the_run_does(tmp_path, recipe, home, tiny_model):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    work = tmp_path / "work"
    work.mkdir()
    (work / "datasets.py").write_text("raise ImportError('a file beside the notebook hid the library')")
    trained = cli(
        "run",
        recipe,
        "train.num_train_epochs=5.5",
        "lora.modules_to_save=[lm_head]",
        "--name",
        "count",
        cwd=work,
    )
    assert trained.returncode == 0, trained.stderr
    assert "step 33/33  loss" in trained.stdout
    shown = json.loads(cli("show", "count", "--json").stdout)
    assert (shown["status"], shown["world_size"], shown["engine"], shown["error"]) == (
        "finished",
        1,
        "fast",
        None,
    )
    assert [row["step"] for row in shown["metrics"]] == list(range(1, 34))
    assert cli("ls").stdout.splitlines()[1].split()[:3] == ["count", "finished", "33/33"]

    merged = tmp_path / "merged model"
    assert cli("merge", "count", "--output", merged).stdout.strip() == str(merged)
    assert cli("merge", "count", "--output", merged).returncode == 2
    ids = torch.arange(3, 40)[None]
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), shown["output"])
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(merged)(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0
    )
    assert (
        AutoTokenizer.from_pretrained(merged).chat_template
        == AutoTokenizer.from_pretrained(tiny_model).chat_template
    )

    registered = cli("register", "count", "--as", "counter", cwd=work)
    assert registered.stdout.startswith("models:/counter/1"), registered.stderr
    env = os.environ | {
        "MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    printed = subprocess.check_output([sys.executable, "-c", ANSWER_IN_A_NEW_PROCESS], env=env, text=True)
    message, run_id, status, parameters, losses = json.loads(printed.splitlines()[-1])
    assert (run_id, status) == (shown["mlflow_run_id"], "FINISHED")
    assert (parameters["lora.r"], parameters["plan.engine"]) == ("16", "fast")
    assert sorted(losses) == [[row["step"], row["loss"]] for row in shown["metrics"]]
    chatted = cli("chat", "count", "Count to 3, 5.", "--max-new-tokens", 30).stdout
    assert message["content"].startswith("1 2")
    assert chatted.endswith(f"tuned: {message['content']}\n")
    assert [path.name for path in work.iterdir()] == ["datasets.py"]

    assert cli("rm", "count").returncode == 0
    assert cli("show", "count").returncode == 2


@pytest.mark.slow
def test_a_detached_run_is_stopped_and_a_failed_one_exits_with_1(recipe, home, no_mlflow):
    held = "compute.setup=" + waiting_for(home / "runs/wild/requests/stop-1")
    wild = ["train.optim=sgd", "train.learning_rate=1e30"]
    assert cli("run", recipe, held, *wild, "--name", "wild", "--detach").stdout == "wild\n"
    assert cli("rm", "wild").returncode == 2
    assert cli("stop", "wild").stdout == "wild: stopped\n"
    resumed = cli("resume", "wild")
    assert resumed.returncode == 1
    assert "learning_rate" in resumed.stderr
    assert cli("wait", "wild").returncode == 1
    assert "RunError" in cli("logs", "wild", "--rank", 0).stdout
