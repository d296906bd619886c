"""The `compute` keys, profiles and the queue's answers, with no cluster."""

import os
import socket
import tempfile

import pytest

from nbfinetune import InputError, Recipe, RunError
from nbfinetune.launch import slurm
from nbfinetune.notebook.panel.form import Form
from nbfinetune.plan.profiles import with_profile
from nbfinetune.recipe.load import load_recipe, parse_keys
from nbfinetune.runs.files import write_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import status_of
from nbfinetune.supervisor.nodes import ADDRESS, Node, listen
from nbfinetune.supervisor.staging import Stage
from tests.training import cli, start


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        ({"nodes": 2}, "several nodes need Slurm"),
        ({"slurm": {}, "gpus": [0, 1]}, "`gpus: 2`"),
        ({"slurm": {"nodes": 2}}, "set compute.nodes"),
        ({"slurm": {"comment": "a\n#SBATCH --exclusive"}}, "one line of text"),
        ({"slurm": {"p": "gpu"}}, "not a long option"),
        ({"slurm": {"signal": "KILL@60"}}, "USR1@SECONDS"),
        ({"env": {"A;b": "1"}}, "cannot be a variable's name"),
        ({"env": {"RANK": 1}}, "sets RANK itself"),
        ({"env": {"HF_TOKEN": "abc"}}, "env.HF_TOKEN holds a secret"),
        ({"setup": "export https_proxy=http://me:word@proxy"}, "setup holds a secret"),
        ({"setup": "echo 'unclosed"}, "not valid bash"),
        ({"host": "-oProxyCommand=x"}, "must be `name` or `user@name`"),
        ({"host": "a b"}, "must be `name` or `user@name`"),
        ({"container": {"image": "--privileged"}}, "compute.container.image"),
        ({"container": {"image": "i", "runtime": "pyxis"}}, "pyxis is part of Slurm"),
        ({"container": {"image": "i"}, "stage": "environment"}, "brings its own environment"),
        ({"profile": "nowhere"}, "there is no 'nowhere'"),
    ],
)
def test_a_bad_setting_is_refused_before_a_run_is_made(home, compute, message):
    with pytest.raises(InputError, match=message):
        start("org/model", "data", compute=compute)
    assert not home.exists()


def test_a_home_that_slurm_cannot_log_in_is_refused(tmp_path):
    with pytest.raises(InputError, match="no backslash or line break"):
        slurm.options(
            Recipe(model="m", data="d", compute={"slurm": {}}).compute, RunFolder(tmp_path / "a\nb")
        )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"gres": "gpu:8", "cpus-per-task": "32", "signal": "USR1@300", "requeue": True}),
        ({"gres": "gpu:a100:8", "cpus": 12}, {"gres": "gpu:a100:8", "cpus-per-task": "12"}),
        ({"gres": "nvme:1", "exclusive": True}, {"gres": "gpu:8,nvme:1", "cpus-per-task": None}),
        ({"gpus_per_node": "h100:8", "time": 10}, {"gres": None, "signal": "USR1@150"}),
        ({"time": "1-0", "requeue": False}, {"signal": "USR1@300", "requeue": None, "no-requeue": True}),
    ],
)
def test_our_defaults_for_sbatch_give_way_to_the_recipe(tmp_path, given, expected):
    compute = Recipe(model="m", data="d", compute={"gpus": 8, "slurm": given}).compute
    options = slurm.options(compute, RunFolder(tmp_path))
    assert {name: options.get(name) for name in expected} == expected


@pytest.fixture
def site(tmp_path, monkeypatch):
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.setenv("NBFINETUNE_PROFILES", str(folder))
    (folder / "big.yaml").write_text(
        "gpus: 8\nslurm: {partition: gpu, time: 12:00:00}\nenv: {NCCL_DEBUG: WARN}\n"
    )
    return folder


def test_a_dry_run_writes_out_the_profile_and_prints_the_job_with_no_slurm_at_hand(site, tmp_path, home):
    (path := tmp_path / "recipe.yaml").write_text("model: org/model\ndata: org/data\ncompute: {profile: big}")
    printed = cli("run", path, "compute.nodes=4", "compute.slurm.time=30", "--dry-run").stdout
    compute = load_recipe(parse_keys(printed)).compute
    assert (compute.profile, compute.slurm) == (None, {"partition": "gpu", "time": "30"})
    for text in (
        "32 rank(s) on the GPU",
        "#SBATCH --nodes=4",
        "#SBATCH --gres=gpu:8",
        "export NCCL_DEBUG=WARN",
    ):
        assert text in printed
    assert not home.exists()


def test_a_users_profile_wins_over_the_sites_and_its_mistakes_name_the_file(site, home):
    (home / "profiles").mkdir(parents=True)
    (home / "profiles/big.yaml").write_text("gpu: 2")
    with pytest.raises(InputError, match=r"home/profiles/big\.yaml.*Did you mean gpus"):
        with_profile(Recipe(model="m", data="d", compute={"profile": "big"}))


def test_the_panel_lists_profiles_and_offers_their_gpus(site):
    form = Form({"data": "org/data", "compute": {"gpus": 0}}, {})
    assert list(form.profile.options) == ["This machine", "big"]
    assert form.boxes(form.profile)[0].layout.display != "none"
    form.profile.value, form.nodes.value = "big", "4"
    assert (form.gpus.label, form.keys()["compute"]) == (
        "8 per node",
        {"profile": "big", "gpus": 8, "nodes": 4},
    )
    form.profile.value = ""
    assert list(form.keys()["compute"]) == ["gpus"]


def test_many_looks_at_a_job_ask_slurm_once_and_no_answer_is_no_failure(tmp_path, monkeypatch):
    (squeue := tmp_path / "squeue").write_text(
        f"#!/bin/sh\necho >> {tmp_path}/asked\necho timed out >&2\nexit 1"
    )
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("nbfinetune.runs.queue._SHORTEST_PAUSE", 30)
    folder = RunFolder.create("sql")
    folder.attempt(1).path.mkdir(parents=True)
    write_json(folder.attempt(1).job, {"id": "7", "name": "sql"})
    (status,) = {status_of(folder) for _ in range(50)}
    assert status.state == "queued" and "Slurm does not answer: timed out" in status.detail
    assert (tmp_path / "asked").read_text() == "\n"


def test_the_rendezvous_listens_on_the_first_nodes_address_alone(monkeypatch):
    monkeypatch.setenv(ADDRESS, "127.0.0.1")
    store, address = listen(Node(0, 2, "n1"), 2)
    with store, socket.create_connection((address, store.getsockname()[1])):
        assert store.getsockname()[0] == "127.0.0.1"


def test_staging_sweeps_up_after_a_killed_job_and_spares_a_live_one(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    live, killed = Stage(lambda: None), Stage(lambda: None)
    os.close(killed._lock)
    new = Stage(lambda: None)
    assert set(tmp_path.iterdir()) == {live.path, new.path}


@pytest.mark.slow
def test_setup_runs_before_a_local_run_too_and_its_failure_is_shown(no_mlflow, tiny_model, chats):
    run = start(tiny_model, chats, compute__setup=["echo loading", "no-such-module load cuda"])
    with pytest.raises(RunError, match=r"(?s)could not start.*no-such-module: command not found"):
        run.wait()
