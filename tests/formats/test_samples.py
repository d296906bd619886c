"""What earlier releases stored opens, whole, in this one."""

import json
import shutil
from pathlib import Path

import pytest

import nbfinetune
from nbfinetune.cli.runs import ls
from nbfinetune.plan.profiles import read_profile
from nbfinetune.runs.folder import FORMAT_VERSION
from tests.formats.write_sample import MADE_IN
from tests.training import curve, weights


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def expected(request, home):
    shutil.copytree(Path(__file__).with_name(str(request.param)), home, ignore=shutil.ignore_patterns("*.xz"))
    for name in ("recipe.yaml", "plan.json"):  # they name the base model's folder
        path = home / "runs/stopped" / name
        path.write_text(path.read_text().replace(str(MADE_IN), str(home)))
    return json.loads((home / "expected.json").read_text())


def test_stored_runs_and_profiles_open(expected, no_mlflow, capsys):
    run, function = nbfinetune.Run("stopped"), nbfinetune.Run("function")
    assert (run.status, run.recipe.lora.r, bool(weights(run.output))) == ("stopped", 2, True)
    assert list(curve(run).values()) == expected["losses"][: expected["stopped_at"]]
    assert (function.results(), curve(function)) == ([{"answer": 42}], {1: 2.5})
    assert read_profile("small").env == {"OMP_NUM_THREADS": "1"}
    ls(as_json=True)
    listed = {row["name"]: row["status"] for row in json.loads(capsys.readouterr().out)}
    assert listed == {"stopped": "stopped", "function": "finished"}


@pytest.mark.slow
@pytest.mark.cold
def test_a_stored_run_resumes_to_the_losses_that_it_would_have_had_and_merges(expected, no_mlflow):
    run = nbfinetune.Run("stopped").resume().wait()
    assert list(curve(run).values()) == pytest.approx(expected["losses"], abs=1e-4)
    assert weights(run.merge())
