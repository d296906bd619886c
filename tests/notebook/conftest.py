import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import pytest
from filelock import FileLock
from playwright.sync_api import expect, sync_playwright

from nbfinetune import Run
from tests.notebook.kernel import Kernel
from tests.notebook.lab import PATIENCE_MS, Lab

_LABEXTENSION = Path(__file__).parents[2] / "labextension"
_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
_JUPYTER_FOLDERS = ("IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")
_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


@pytest.fixture(autouse=True)
def own_jupyter_folders(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """So that neither the developer's settings nor their kernels take part."""
    for name in _JUPYTER_FOLDERS:
        monkeypatch.setenv(name, str(tmp_path / name.lower()))


def _end(server: subprocess.Popen[bytes]) -> None:
    # Killed if need be: told to stop while a kernel is starting, JupyterLab can hang for ever.
    if server.poll() is None:
        process = psutil.Process(server.pid)
        family = [process, *process.children()]
        server.terminate()
        for left in psutil.wait_procs(family, timeout=10)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                left.kill()
    server.wait()


def _link(variable: str, name: str, target: Path) -> None:
    path = Path(os.environ[variable], name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


@contextlib.contextmanager
def jupyter_lab(root: Path, token: str, base_url: str = "/") -> Iterator[str]:
    """Yields the address of a server whose kernels start in `root`."""
    for plugin, values in _SETTINGS.items():
        path = Path(os.environ["JUPYTER_CONFIG_DIR"], "lab/user-settings", f"{plugin}.jupyterlab-settings")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    options += ["--LabApp.extension_manager=readonly", f"--ServerApp.base_url={base_url}"]
    _link("JUPYTER_CONFIG_DIR", "jupyter_server_config.d/nbfinetune.json", _LABEXTENSION / "server.json")
    log = root.parent / "jupyter.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=root,
            env={**os.environ, "JUPYTER_TOKEN": token, "JUPYTER_PREFER_ENV_PATH": "0"},
            stdout=output,
            stderr=output,
        )
    try:
        info = Path(os.environ["JUPYTER_RUNTIME_DIR"], f"jpserver-{server.pid}.json")
        while "is running at" not in log.read_text() or not (info.exists() and info.stat().st_size):
            assert server.poll() is None, log.read_text()
            time.sleep(0.1)
        yield json.loads(info.read_text())["url"]
    finally:
        _end(server)


@contextlib.contextmanager
def open_lab(root: Path, chromium: str, base_url: str = "/") -> Iterator[Lab]:
    token = secrets.token_hex()
    root.mkdir()
    expect.set_options(timeout=PATIENCE_MS)
    with jupyter_lab(root, token, base_url) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_CHROMIUM_FLAGS)
        context = browser.new_context(viewport={"width": 1280, "height": 1400})
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        lab = Lab(context.new_page(), url, token, root)
        yield lab
        browser.close()
    assert lab.script_errors == []
    assert [address for address in lab.requests if not address.startswith((url, "blob:", "data:"))] == []


def build_labextension() -> None:
    with FileLock(_LABEXTENSION / ".build.lock"):
        subprocess.run(["make", "--silent", "labextension"], cwd=_LABEXTENSION.parent, check=True)


def link_labextension() -> None:
    """This checkout's, whichever is installed."""
    build_labextension()
    _link("JUPYTER_DATA_DIR", "labextensions/nbfinetune", _LABEXTENSION / "dist")


@pytest.fixture
def lab(tmp_path: Path, need_program: Callable[[str, str], str]) -> Iterator[Lab]:
    """With our labextension, and under a base_url as on JupyterHub."""
    need_program("npm", "nodejs, 20.19 or newer")
    link_labextension()
    with open_lab(tmp_path / "notebooks", need_program("chromium", "chromium"), "/user/ada/") as lab:
        yield lab


@pytest.fixture(scope="module")
def shared_server(
    tmp_path_factory: pytest.TempPathFactory,
    need_program: Callable[[str, str], str],
    preloaded: dict[str, str],
) -> Iterator[Lab]:
    """Playwright has one loop, so a module that uses this cannot also use `lab`."""
    need_program("npm", "nodejs, 20.19 or newer")
    folder = tmp_path_factory.mktemp("shared")
    env = {name: str(folder / name.lower()) for name in _JUPYTER_FOLDERS}
    env |= preloaded | {"NBFINETUNE_HOME": str(folder / "home"), "NBFINETUNE_TRACKING": "off"}
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith(("MLFLOW_", "TRITON_INTERPRET"))]:
                patch.delenv(name)
            for name, value in env.items():
                patch.setenv(name, value)
            link_labextension()
            chromium = need_program("chromium", "chromium")
            lab = stack.enter_context(open_lab(folder / "notebooks", chromium, "/user/ada/"))
        yield lab


@pytest.fixture
def shared_lab(
    shared_server: Lab, home: Path, no_mlflow: None, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Lab]:
    """As `lab`, with one server and browser for the module. The test has the server's home, with no runs."""
    lab, runs = shared_server, shared_server.root.with_name("home") / "runs"
    monkeypatch.setenv("NBFINETUNE_HOME", str(runs.parent))
    lab.page.set_viewport_size({"width": 1280, "height": 800})
    yield lab
    lab.close_notebooks()
    for run in runs.glob("*/recipe.yaml"):
        Run(run.parent).stop(force=True)
    shutil.rmtree(runs, ignore_errors=True)
    errors, lab.script_errors = lab.script_errors, []
    assert errors == []


@pytest.fixture
def plain_lab(tmp_path: Path, need_program: Callable[[str, str], str]) -> Iterator[Lab]:
    """With widgets alone, as other front ends have."""
    settings = Path(os.environ["JUPYTER_CONFIG_DIR"], "labconfig/page_config.json")
    settings.parent.mkdir(parents=True)
    settings.write_text(json.dumps({"disabledExtensions": {"nbfinetune": True}}))
    with open_lab(tmp_path / "notebooks", need_program("chromium", "chromium")) as lab:
        yield lab


@pytest.fixture
def kernel(tmp_path: Path, no_mlflow: None) -> Iterator[Kernel]:
    with contextlib.closing(Kernel(str(tmp_path))) as kernel:
        kernel.printed("%load_ext nbfinetune\nimport sys, nbfinetune")
        yield kernel
