"""Secrets stay unwritten, and other people's files stay unexecuted."""

import json
import os
import pickle
import shutil

import nbformat
import pytest
from nbclient import NotebookClient

import nbfinetune
from nbfinetune import InputError, RunError
from nbfinetune.recipe.load import dump_yaml, load_recipe
from nbfinetune.runs.files import write_json
from tests.faults.runs import as_yaml
from tests.notebook.conftest import own_jupyter_folders  # noqa: F401
from tests.servers import free_port
from tests.training import cli, start

TOKEN, PASSWORD, TYPED = "hf_" + "Planted" * 5, "planted-pass-1", "planted-pass-2"
CAPTURING = """
import os, psutil
token, uri = os.environ["HF_TOKEN"], os.environ["MLFLOW_TRACKING_URI"]
settings = {"header": "Bearer " + token, "password": os.environ["MLFLOW_TRACKING_PASSWORD"]}

@nbfinetune.distributed(processes=1, nodes=2, slurm={})
def work(argument, fail):
    print(token, uri, settings)
    lines = [" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])]
    assert not [line for line in lines if token in line or "planted-" + "pass" in line]
    if fail:
        raise ValueError(f"refused: {token} at {uri}")
    return argument == token == os.environ["HF_TOKEN"], settings

assert work.distributed(token, False) == [(True, settings)] * 2
"""


@pytest.mark.slow
@pytest.mark.usefixtures("slurm")
@pytest.mark.cold
def test_planted_secrets_reach_no_file_notebook_script_or_command_line(tmp_path, home, monkeypatch, faults):
    monkeypatch.delenv("NBFINETUNE_TRACKING")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{TYPED}@127.0.0.1:{free_port()}")
    cells = [
        "%load_ext nbfinetune\nimport nbfinetune",
        CAPTURING,
        "work.distributed(token, True)",
        "held = lambda row: str(len(token)) + row['messages'][0]['content']",
        "%%finetune --wait\n" + as_yaml(faults).replace("data:", "data:\n  formatting_func: $held", 1),
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.cells[2].metadata.tags = ["raises-exception"]
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert "ValueError: refused: *** at http://me:***@" in str(notebook.cells[2].outputs)

    files = {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    assert {"function.pkl", "launch.sh", "rank-1.pkl", "notebook-value-1.pkl"} <= {
        path.name for path in files
    }
    files["the notebook"] = nbformat.writes(notebook).encode()
    for secret in (TOKEN, PASSWORD, TYPED):
        assert [name for name, content in files.items() if secret.encode() in content] == []


@pytest.mark.slow
def test_a_models_own_code_is_not_run_unless_the_recipe_says_so(tmp_path, no_mlflow, tiny_model, chats):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    config = json.loads((model / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    write_json(model / "config.json", config | {"model_type": "own", "auto_map": classes})
    with pytest.raises((InputError, RunError), match="trust_remote_code"):
        start(model, chats).wait(timeout=200)
    assert not (tmp_path / "ran").exists()


def test_yaml_builds_no_object_and_has_a_size_limit(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(f"model: !!python/object/apply:os.mkdir [{tmp_path}/ran]")
    with pytest.raises(InputError, match="not valid YAML"):
        load_recipe(path)
    assert not (tmp_path / "ran").exists()
    path.write_text("#" * 2**21)
    with pytest.raises(InputError, match="over 1 MiB"):
        load_recipe(path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.slow
def test_viewing_a_folder_that_somebody_sent_executes_nothing_from_it(tmp_path, home, monkeypatch):
    """It is the mirror of a run that has not ended, so that a view would like to connect to its host."""
    ran, folder = tmp_path / "ran", home / "runs/theirs"
    (folder / "attempts/1").mkdir(parents=True)
    (tmp_path / "ssh").write_text(f"#!/bin/sh\nmkdir {ran}\n")
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    (folder / "notebook-value-1.pkl").write_bytes(pickle.dumps(Trap(ran)))
    for module in ("sitecustomize", "json", "pandas", "nbfinetune"):
        (folder / f"{module}.py").write_text(f"import os; os.mkdir({str(ran)!r})")
    keys = {
        "model": "a/b",
        "data": {"source": "c/d", "formatting_func": str(folder / "notebook-value-1.pkl")},
    }
    keys |= {"trust_remote_code": True, "compute": {"host": "theirs", "setup": f"mkdir {ran}"}}
    (folder / "recipe.yaml").write_text(dump_yaml(keys))
    write_json(folder / "run.json", {"format": 1, "created": 0, "nbfinetune": "0.1.0"})
    write_json(folder / "attempts/1/start.json", {"world_size": 1})
    state = {"name": "theirs", "folder": "/there", "attempt": 1, "started": True}
    write_json(folder / "remote.json", state | {"status": {"state": "running"}})
    try:
        for command in (["ls"], ["show", "."], ["logs", "."]):
            assert cli(*command, cwd=folder).returncode == 0
        run = nbfinetune.Run("theirs")
        assert (run.status, len(run.metrics), run.recipe.model) == ("running", 0, "a/b")
        assert run.figure() is not None
        with pytest.raises(TimeoutError):
            run.wait(timeout=3)
    finally:
        write_json(folder / "remote.json", state | {"status": {"state": "stopped"}})
    assert not (folder / "mirror.log").exists()
    assert "Left theirs on its host" in cli("rm", "theirs").stdout
    assert not (ran.exists() or folder.exists())
