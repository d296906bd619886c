"""Installs the committed project outside the checkout. Only its dependencies come from this environment."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


class Environment:
    def __init__(self, folder, with_node):
        self.folder, self.prefix = folder, folder / "venv"
        venv.create(self.prefix, symlinks=True)
        # As a plain path, so that the .pth file of an editable nbfinetune there is not followed.
        [packages] = self.prefix.glob("lib/*/site-packages")
        (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
        programs = folder / "programs"
        programs.mkdir()
        for name in ("git", "sh", "bash", "env", *["node", "npm"] * with_node):
            (programs / name).symlink_to(shutil.which(name))
        left_out = ("PYTHONPATH", "NBFINETUNE_NEED_LABEXTENSION")
        self.env = {name: value for name, value in os.environ.items() if name not in left_out}
        self.env |= {"PATH": f"{self.prefix}/bin{os.pathsep}{programs}", "JUPYTER_PREFER_ENV_PATH": "1"}
        self.env |= dict.fromkeys(("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR"), str(folder / "jupyter"))

    def run(self, *words):
        done = subprocess.run(words, cwd=self.folder, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def install(self, what):
        self.run("python", "-m", "pip", "install", "--no-deps", "--ignore-installed", what)
        assert self.run("python", "-c", "import nbfinetune; print(nbfinetune.__file__)").startswith(
            str(self.prefix)
        )

    def check_quickstart(self, model):
        self.run("nbfinetune", "lab", "--copy-only")
        copied = self.folder / "nbfinetune-notebooks"
        assert [len(list(copied.glob(f"{kind}/*.ipynb"))) for kind in ("workshop", "recipes")] == [8, 5]
        (copied / "workshop/1-first-fine-tune.ipynb").write_text("edited")
        self.run("nbfinetune", "lab", "--copy-only")
        assert (copied / "workshop/1-first-fine-tune.ipynb").read_text() == "edited"
        self.env["NBFINETUNE_EXAMPLE_MODEL"] = str(model)
        execute = "from nbclient.cli import main; main()"
        self.run("python", "-c", execute, "--inplace", copied / "quickstart.ipynb")
        assert "models:/sql-assistant/1" in (copied / "quickstart.ipynb").read_text()

    def extension(self):
        findings = json.loads(self.run("nbfinetune", "doctor", "--json"))
        return next(finding for finding in findings if finding["topic"] == "extension")


@pytest.fixture
def clone(tmp_path, need_program):
    need_program("git", "git")
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    return tmp_path / "clone"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_has_the_extension_and_runs_the_quickstart(
    tmp_path, clone, need_program, tiny_model, source
):
    need_program("npm", "nodejs")
    environment = Environment(tmp_path, with_node=source == "git")
    if source == "wheel":
        build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT]
        subprocess.run(build, check=True)
    environment.install(next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{clone.as_uri()}")
    listed = environment.run("python", "-m", "jupyterlab.labextensions", "list")
    [line] = [line for line in listed.splitlines() if line.strip().startswith("nbfinetune v")]
    assert "enabled" in line and "OK" in line
    assert environment.extension()["level"] == "ok"
    environment.check_quickstart(tiny_model)


def test_from_source_with_no_node_all_but_the_extension_works_and_doctor_says_so(tmp_path, clone, tiny_model):
    environment = Environment(tmp_path, with_node=False)
    environment.install(clone)
    shutil.rmtree(clone)
    finding = environment.extension()
    assert "not installed" in finding["text"] and "Node" in finding["fix"]
    environment.check_quickstart(tiny_model)
