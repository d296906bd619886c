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
from typing import Any
from unittest import mock

import psutil
import pytest
from filelock import FileLock
from playwright.sync_api import BrowserContext, expect, sync_playwright

from nbfinetune import Run
from tests.notebook.kernel import Kernel
from tests.notebook.lab import PATIENCE_MS, Lab, Server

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


def build_labextension() -> None:
    with FileLock(_LABEXTENSION / ".build.lock"):
        subprocess.run(["make", "--silent", "labextension"], cwd=_LABEXTENSION.parent, check=True)


def link_labextension() -> None:
    """This checkout's, whichever is installed."""
    build_labextension()
    _link("JUPYTER_DATA_DIR", "labextensions/nbfinetune", _LABEXTENSION / "dist")


@pytest.fixture(scope="package")
def browser(need_program: Callable[[str, str], str], tmp_path_factory: Any) -> Iterator[BrowserContext]:
    """With a profile on disk, whose cache of compiled scripts takes a third off each load of JupyterLab."""
    expect.set_options(timeout=PATIENCE_MS)
    chromium = need_program("chromium", "chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch_persistent_context(
            tmp_path_factory.mktemp("chromium"),
            executable_path=chromium,
            args=_CHROMIUM_FLAGS,
            viewport={"width": 1280, "height": 1400},
            permissions=["clipboard-read", "clipboard-write"],
        ) as context,
    ):
        yield context


@contextlib.contextmanager
def _server(session_home: Any, with_extension: bool) -> Iterator[Server]:
    """With our labextension it is under a base_url, as on JupyterHub."""
    with contextlib.ExitStack() as stack:
        with session_home() as home, mock.patch.dict(os.environ):
            os.environ |= {name: str(home.with_name(name.lower())) for name in _JUPYTER_FOLDERS}
            if with_extension:
                link_labextension()
            # The build check starts yarn for each page.
            page = {"disabledExtensions": {"nbfinetune": not with_extension}, "buildCheck": False}
            settings = Path(os.environ["JUPYTER_CONFIG_DIR"], "labconfig/page_config.json")
            settings.parent.mkdir(parents=True)
            settings.write_text(json.dumps(page))
            root, token = home.with_name("notebooks"), secrets.token_hex()
            root.mkdir()
            url = stack.enter_context(jupyter_lab(root, token, "/user/ada/" if with_extension else "/"))
        yield Server(url, token, root, home)


@pytest.fixture(scope="package")
def server(session_home: Any, need_program: Callable[[str, str], str]) -> Iterator[Server]:
    need_program("npm", "nodejs, 20.19 or newer")
    with _server(session_home, with_extension=True) as server:
        yield server


@pytest.fixture(scope="package")
def plain_server(session_home: Any) -> Iterator[Server]:
    with _server(session_home, with_extension=False) as server:
        yield server


@pytest.fixture
def open_page(
    browser: BrowserContext, empty_store: Path, no_mlflow: None, monkeypatch: pytest.MonkeyPatch
) -> Callable[[Server], contextlib.AbstractContextManager[Lab]]:
    """The test takes the server's home. Afterwards the server has no kernel, run or file again."""

    @contextlib.contextmanager
    def open_page(server: Server) -> Iterator[Lab]:
        monkeypatch.setenv("NBFINETUNE_HOME", str(server.home))
        server.home.mkdir(exist_ok=True)
        shutil.copy(empty_store, server.home)
        lab = Lab(browser.new_page(), server.url, server.token, server.root)
        yield lab
        lab.page.close()
        server.end_kernels()
        for run in server.home.glob("runs/*/recipe.yaml"):
            Run(run.parent).stop(force=True)
        for path in (server.home, *server.root.iterdir()):  # moved, since a process may still write there
            path.rename(server.home.with_name(secrets.token_hex()))
        for theme in server.home.parent.glob("jupyter_config_dir/**/themes.jupyterlab-settings"):
            theme.unlink()
        assert lab.script_errors == []
        assert [each for each in lab.requests if not each.startswith((server.url, "blob:", "data:"))] == []

    return open_page


@pytest.fixture
def lab(server: Server, open_page: Any) -> Iterator[Lab]:
    """JupyterLab with our labextension."""
    with open_page(server) as lab:
        yield lab


@pytest.fixture
def plain_lab(plain_server: Server, open_page: Any) -> Iterator[Lab]:
    """With widgets alone, as other front ends have."""
    with open_page(plain_server) as lab:
        yield lab


@pytest.fixture
def slurm_lab(slurm: None, session_home: Any, open_page: Any, need_program: Any) -> Iterator[Lab]:
    """As `lab`, with a server that can reach the test cluster."""
    need_program("npm", "nodejs, 20.19 or newer")
    with _server(session_home, with_extension=True) as own, open_page(own) as lab:
        yield lab


@pytest.fixture
def kernel(tmp_path: Path, no_mlflow: None) -> Iterator[Kernel]:
    with contextlib.closing(Kernel(str(tmp_path))) as kernel:
        kernel.printed("%load_ext nbfinetune\nimport sys, nbfinetune")
        yield kernel
