"""Every command and cell in the README is run."""

import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import nbformat
import pytest
import requests
from nbclient import NotebookClient

from tests import tiny
from tests.notebook.conftest import own_jupyter_folders  # noqa: F401
from tests.servers import free_port
from tests.training import wait_until

ROOT = Path(__file__).parents[1]
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
CELLS = [text for language, text in BLOCKS if language != "sh"]
COMMANDS = [
    line.partition("#")[0].strip() for kind, text in BLOCKS if kind == "sh" for line in text.splitlines()
]
SERVERS = {"make lab": "notebooks/quickstart.ipynb", "nbfinetune lab": "quickstart.ipynb"}
IN_A_TERMINAL = ["nbfinetune doctor", "nbfinetune run recipe.yaml"]


@pytest.fixture(autouse=True)
def own_programs_first(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def test_no_command_is_left_out_and_every_link_leads_somewhere():
    # `make test` is what runs this, and tests/test_installing.py runs pip on a clone.
    assert set(COMMANDS) == {*SERVERS, *IN_A_TERMINAL, "make test", "pip install ."}
    assert "\nstage make test\n" in (ROOT / ".ci/run").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert all(extra in (ROOT / "README.md").read_text() for extra in extras.keys() - {"dev"})
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", "downloaded"])
def test_the_cells_and_the_terminal_commands_run(tmp_path, monkeypatch, tiny_model, model):
    if model == "tiny":
        [name] = re.findall(r"^model: (\S+)", "".join(CELLS), re.MULTILINE)
        tiny.put_in_hub_cache(tiny_model, name, tmp_path / "hub")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    rows = tiny.write_chats(tmp_path / "all.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "chats.jsonl").write_text(min(rows, key=len))
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert "models:/assistant/1" in str(notebook.cells[-1].outputs)

    monkeypatch.setenv("NBFINETUNE_TRACKING", "off")
    [recipe] = [cell.partition("\n")[2] for cell in CELLS if cell.startswith("%%finetune")]
    (tmp_path / "recipe.yaml").write_text(recipe)
    for command in IN_A_TERMINAL:
        said = subprocess.run(command.split(), cwd=tmp_path, capture_output=True, text=True)
        assert said.returncode == 0, said.stdout + said.stderr
    assert ": finished" in said.stdout


@pytest.mark.slow
@pytest.mark.parametrize("command", SERVERS)
def test_jupyterlab_opens_on_the_quickstart(tmp_path, monkeypatch, need_program, command):
    monkeypatch.setenv("JUPYTER_TOKEN", "token")
    options = ["--no-browser", "--ip=127.0.0.1", f"--port={(port := free_port())}"]
    if command == "make lab":
        need_program("make", "make")
        if not (ROOT / ".venv/installed").exists():
            pytest.skip("needs `make install`")
        # --old-file: it must not install anything anew under the other tests.
        words, folder = (
            ["make", "lab", "--old-file=.venv/installed", f"LAB_OPTIONS={' '.join(options)}"],
            ROOT,
        )
    else:
        words, folder = [*command.split(), "--", *options], tmp_path

    def get(path):
        try:
            return requests.get(
                f"http://127.0.0.1:{port}/{path}?token=token", allow_redirects=False, timeout=60
            )
        except requests.ConnectionError:
            assert server.poll() is None

    with subprocess.Popen(words, cwd=folder, stdin=subprocess.DEVNULL, process_group=0) as server:
        try:
            assert f"/lab/tree/{SERVERS[command]}" in wait_until(lambda: get("")).headers["Location"]
            assert get(f"api/contents/{SERVERS[command]}").ok and get("nbfinetune/runs").ok
        finally:
            os.killpg(server.pid, signal.SIGKILL)
