import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.notebook.kernel import Kernel
from tests.notebook.lab import PATIENCE_MS, Lab

_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}


@pytest.fixture(autouse=True)
def own_jupyter_folders(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """So that neither the developer's settings nor their kernels take part."""
    for name in ("IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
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


@contextlib.contextmanager
def jupyter_lab(root: Path, token: str) -> Iterator[str]:
    """Yields the address of a server whose kernels start in `root`."""
    for plugin, values in _SETTINGS.items():
        path = Path(os.environ["JUPYTER_CONFIG_DIR"], "lab/user-settings", f"{plugin}.jupyterlab-settings")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    options += ["--LabApp.extension_manager=readonly"]
    log = root.parent / "jupyter.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=root,
            env={**os.environ, "JUPYTER_TOKEN": token},
            stdout=output,
            stderr=output,
        )
    try:
        info = Path(os.environ["JUPYTER_RUNTIME_DIR"], f"jpserver-{server.pid}.json")
        while "is running at" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.1)
        yield json.loads(info.read_text())["url"]
    finally:
        _end(server)


@pytest.fixture
def lab(tmp_path: Path, need_program: Callable[[str, str], str]) -> Iterator[Lab]:
    chromium, token, root = need_program("chromium", "chromium"), secrets.token_hex(), tmp_path / "notebooks"
    root.mkdir()
    expect.set_options(timeout=PATIENCE_MS)
    with jupyter_lab(root, token) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_CHROMIUM_FLAGS)
        context = browser.new_context(viewport={"width": 1280, "height": 1400})
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        lab = Lab(context.new_page(), url, token, root)
        yield lab
        browser.close()
    assert lab.script_errors == []
    assert [address for address in lab.requests if not address.startswith((url, "blob:", "data:"))] == []


@pytest.fixture
def kernel(tmp_path: Path, no_mlflow: None) -> Iterator[Kernel]:
    with contextlib.closing(Kernel(str(tmp_path))) as kernel:
        kernel.printed("%load_ext nbfinetune\nimport sys, nbfinetune")
        yield kernel
