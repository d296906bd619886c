import json
import os

import pytest

from tests.servers import free_port
from tests.training import cli

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("slurm")
def test_a_sound_machine_has_no_problem():
    said = cli("doctor", "--json")
    findings = {finding["topic"]: finding for finding in json.loads(said.stdout)}
    assert said.returncode == 0, findings
    assert list(findings) == ["versions", "gpus", "host", "disk", "mlflow", "slurm", "extension"]
    assert "gpu" in findings["slurm"]["text"] and "torch 2" in findings["versions"]["text"]


@pytest.mark.cold
def test_each_thing_that_is_amiss_comes_with_its_fix(tmp_path, home, monkeypatch):
    (old := tmp_path / "old/trl-0.9.0.dist-info").mkdir(parents=True)
    (old / "METADATA").write_text("Name: trl\nVersion: 0.9.0\n")
    monkeypatch.setenv("PYTHONPATH", str(old.parent), prepend=os.pathsep)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:planted-password@127.0.0.1:{free_port()}")
    monkeypatch.setenv("NBFINETUNE_PROFILES", str(tmp_path))
    (tmp_path / "site.yaml").write_text("gpu: 8")
    home.touch()
    said = cli("doctor")
    assert said.returncode == 1
    for text in ("pip install 'trl<", "set NBFINETUNE_HOME", "correct MLFLOW_TRACKING_URI", "site.yaml"):
        assert text in said.stdout
    assert "planted-password" not in said.stdout + said.stderr
