import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.notebook.conftest import build_labextension

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
LABEXTENSION = "nbfinetune-{}.data/data/share/jupyter/labextensions/nbfinetune/"


def build(source, target, out, **variables):
    """With no Node."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("NBFINETUNE_NEED")}
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", out]
    return subprocess.run(
        command, cwd=source, env=env | {"PATH": "", **variables}, capture_output=True, text=True
    )


def test_a_wheel_has_the_prebuilt_labextension_and_without_node_has_all_else(tmp_path, need_program):
    need_program("npm", "nodejs, 20.19 or newer")
    build_labextension()
    assert not build(ROOT, "sdist", tmp_path).returncode
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        assert not [name for name in sdist.getnames() if "node_modules" in name]
        sdist.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()

    assert not build(source, "wheel", tmp_path / "whole").returncode
    shutil.rmtree(source / "labextension" / "dist")
    assert "The labextension is left out" in build(source, "wheel", tmp_path / "lean").stderr
    assert "npm is not installed" in build(source, "wheel", tmp_path, NBFINETUNE_NEED_LABEXTENSION="1").stderr

    whole, lean = (zipfile.ZipFile(next((tmp_path / kind).glob("*.whl"))) for kind in ("whole", "lean"))
    folder = LABEXTENSION.format(source.name.partition("-")[2])
    entry = json.loads(whole.read(f"{folder}package.json"))["jupyterlab"]["_build"]["load"]
    assert folder + entry in whole.namelist()
    assert lean.namelist() == [name for name in whole.namelist() if not name.startswith(folder)]
    assert any(name.endswith("jupyter_server_config.d/nbfinetune.json") for name in lean.namelist())


def test_the_lock_file_names_no_registry():
    packages = json.loads((ROOT / "labextension" / "package-lock.json").read_text())["packages"]
    assert not [name for name, package in packages.items() if "resolved" in package]
