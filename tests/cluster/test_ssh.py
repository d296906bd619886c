"""Runs sent over a real ssh connection to the test cluster."""

import json
import shutil

import pytest

import nbfinetune
from nbfinetune import InputError
from nbfinetune.cli.runs import rm
from nbfinetune.launch.ssh.uploads import with_uploads
from nbfinetune.recipe.freeze import freeze
from nbfinetune.recipe.load import dump_yaml
from nbfinetune.runs.files import is_locked
from tests.cluster.slurm import AWKWARD, TWO_NODES, job_of, jobs, output_of, processes_of
from tests.train import grpo
from tests.training import cli, curve, notes, recipe, start, wait_for_step, wait_until, weights

pytestmark = pytest.mark.usefixtures("no_mlflow")


@pytest.mark.slow
def test_a_run_over_ssh_survives_a_cut_a_requeue_and_a_stop_with_the_local_losses(
    tmp_path, monkeypatch, faults, login, tiny_model, chats
):
    monkeypatch.chdir(tmp_path)
    faults.data = shutil.copy(chats, tmp_path / f'{AWKWARD}\n"chats".jsonl')
    faults.arm("wait", step=8)
    run = faults.start(**TWO_NODES | login.settings)
    there = wait_until(lambda: next(login.home.glob("runs/*/run.json"), None) or run.error).parent
    faults.data.unlink()

    wait_for_step(faults.until_struck(run), 3)
    login.cut()
    wait_until(lambda: "No connection to login" in repr(run), 60)
    seen = len(curve(run))
    output_of("scontrol", "requeue", job := job_of(there))
    wait_until((there / "attempts/1/interrupted").exists, 60)
    faults.arm("wait", step=7)  # of the next attempt
    wait_until(lambda: output_of("squeue", "-h", "-j", job, "-o", "%T").strip() == "PENDING")
    output_of("scontrol", "update", f"JobId={job}", "StartTime=now")

    faults.until_struck(run)
    assert (run.status, len(curve(run))) == ("running", seen)
    for mirror in processes_of(run.folder, "nbfinetune.launch.ssh.mirror"):
        mirror.kill()  # the laptop has been off
    wait_until(lambda: not is_locked(run.folder / "mirror.lock"))
    assert "As last seen" in repr(run)
    login.start()
    run = nbfinetune.Run(run.name)
    wait_for_step(run, seen + 5)
    run.stop(wait=False)
    wait_until((there / "requests/stop-2").exists, 60)
    faults.lift()
    run.stop()
    assert (run.status, jobs(), processes_of(there)) == ("stopped", [], [])
    assert weights(run.output)

    run.resume(slurm={"comment": "moved"}).wait()
    assert "#SBATCH --comment=moved" in (there / "attempts/3/launch.sh").read_text()
    assert notes(run).count("Resumed from") == 2
    assert curve(run) == pytest.approx(faults.losses, abs=1e-4)
    assert (run.output / "adapter_model.safetensors").read_bytes() == (
        there / "output/adapter_model.safetensors"
    ).read_bytes()
    assert len(list(login.home.glob("runs/*"))) == 1
    assert not list(tmp_path.rglob("pwned"))
    assert login.home.stat().st_mode & 0o077 == 0
    login.home.rename(away := tmp_path / "away")
    assert json.loads((run.output / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        tiny_model
    )
    assert weights(run.merge())

    away.rename(login.home)
    login.cut()
    with pytest.raises(InputError, match="has a copy on login, which cannot be reached"):
        rm(run.name)
    login.start()
    (needing := login.home / "runs/theirs").mkdir()
    (needing / "recipe.yaml").write_text(dump_yaml({"model": str(there)}))
    with pytest.raises(InputError, match=r"On login: The run .* is needed by theirs"):
        rm(run.name)
    shutil.rmtree(needing)
    rm(shutil.copytree(run.folder, run.folder.with_name("copy")).name)
    assert there.exists() and run.folder.exists()
    rm(run.name)
    assert not (there.exists() or run.folder.exists())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"compute__host": "stranger"}, "Host key verification failed"),
        ({"compute__setup": "no-such-module load python"}, "no-such-module: command not found"),
        ({"compute__slurm": {"partition": "nowhere"}}, "Slurm refuses the job: invalid partition"),
    ],
)
@pytest.mark.cold
def test_what_the_host_refuses_is_bad_input_and_leaves_no_run(
    home, login, tiny_model, chats, settings, reason
):
    with pytest.raises(InputError, match=reason):
        start(tiny_model, chats, **login.settings | settings)
    assert not (home.exists() or login.home.exists())


@pytest.mark.slow
@pytest.mark.cold
def test_a_dry_run_shows_the_hosts_own_script(tmp_path, login, tiny_model, chats):
    keys = recipe(tiny_model, chats, **TWO_NODES | login.settings).model_dump(mode="json", exclude_unset=True)
    (tmp_path / "recipe.yaml").write_text(dump_yaml(keys))
    printed = cli("run", tmp_path / "recipe.yaml", "--dry-run").stdout
    assert "#SBATCH --nodes=2" in printed and f"{login.home.parent}/home a b" in printed
    assert not login.home.exists()


def test_every_file_that_a_recipe_names_is_sent_and_hub_ids_are_not(tmp_path):
    for name in ("a.jsonl", "b.jsonl", "eval/c.jsonl", "eval/.git/config", "t.jinja", "other.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).touch()
    data = {"source": [f"{tmp_path}/*.jsonl", "org/data"], "eval": f"{tmp_path}/eval", "formatting_func": str}
    asked = nbfinetune.Recipe(
        model="org/model", data=data, chat_template=tmp_path / "t.jinja", compute={"host": "h"}
    )
    keys, files = with_uploads(freeze(asked, tmp_path / "inputs"), "/up[1]")
    assert {path.name for path in files} == {
        "a.jsonl",
        "b.jsonl",
        "c.jsonl",
        "t.jinja",
        "notebook-value-1.pkl",
    }
    assert keys["data"]["source"] == [{"source": f"/up[[]1]{tmp_path}/*.jsonl"}, {"source": "org/data"}]
    assert (keys["model"], keys["chat_template"]) == ("org/model", f"/up[1]{tmp_path}/t.jinja")


@pytest.mark.usefixtures("no_mlflow")
@pytest.mark.slow
def test_grpo_with_a_teacher_on_two_nodes_of_another_host_has_the_local_rollouts(tmp_path, login):
    def letters(completion):
        return sum(map(str.isalpha, completion))

    model = grpo.save_model(tmp_path / "model")
    keys = {"reward": letters, "teacher": grpo.save_model(tmp_path / "teacher", hidden_size=32)}
    here = nbfinetune.finetune(grpo.recipe(model, **keys))
    there = nbfinetune.finetune(
        grpo.recipe(model, **keys, **TWO_NODES | login.settings, train__per_device_train_batch_size=6)
    )
    assert there.wait().rollouts.equals(here.wait().rollouts) and len(here.rollouts) == 36
    assert curve(there, "teacher_kl") == pytest.approx(curve(here, "teacher_kl"), abs=1e-4)


@pytest.mark.slow
def test_a_run_on_a_host_has_its_rows_here_and_is_forked_there(login, tiny_model, chats):
    keys = {"train__save_steps": 2, "train__save_total_limit": None, "compute__slurm": {}}
    parent = start(tiny_model, chats, **keys | login.settings).wait()
    assert len(parent.rows) == 12 and set(parent.rows.file) == {str(chats)}
    fork = parent.fork(4).wait()
    assert curve(fork) == {step: curve(parent)[step] for step in (5, 6)}
    assert list(fork.rows.id) == list(parent.rows.id[8:])
