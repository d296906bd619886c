"""Drives a notebook in real JupyterLab."""

import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import requests
from playwright.sync_api import Locator, Page

PATIENCE_MS = 240_000  # a run spends its first half minute on imports, and CI's machines are slow

_NOTEBOOK = "window.jupyterapp.shell.currentWidget"
_POINTS = """([title, name]) => [...document.querySelectorAll(`figure[aria-label="${title}"] .nbf-canvas`)]
    .at(-1)?.data?.find((trace) => trace.name === name)"""


@dataclass(frozen=True)
class Server:
    url: str
    token: str
    root: Path
    home: Path

    def end_kernels(self) -> None:
        options = {"headers": {"Authorization": f"token {self.token}"}, "timeout": 60}
        for session in requests.get(f"{self.url}api/sessions", **options).json():
            requests.delete(f"{self.url}api/sessions/{session['id']}", **options)


class Lab:
    def __init__(self, page: Page, url: str, token: str, root: Path) -> None:
        self.page, self.root, self._url, self._token = page, root, url, token
        self.script_errors: list[str] = []
        self.console_errors: list[str] = []
        self.requests: list[str] = []
        self.large_messages = 0
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", self._note_error)
        page.on("console", self._note_message)
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("websocket", lambda socket: socket.on("framereceived", self._note_frame))
        page.on("dialog", lambda dialog: dialog.accept())

    def _note_message(self, said: Any) -> None:
        # JupyterLab's debugger says this when a kernel ends with one of its requests unanswered.
        if said.type == "error" and not said.text.startswith(
            "Could not restore the debugger state: Canceled"
        ):
            self.console_errors.append(said.text)

    def _note_error(self, error: Any) -> None:
        self.console_errors.append(error.stack or error.message)
        # The widgets' modules and plotly.js are loaded from blobs.
        if any(ours in (error.stack or "") for ours in ("blob:", "/extensions/nbfinetune/")):
            self.script_errors.append(error.stack)

    def _note_frame(self, payload: bytes | str) -> None:
        self.large_messages += len(payload) > 1_000_000

    def open(self, *cells: str) -> None:
        """A new notebook, in a workspace of its own."""
        name = uuid.uuid4().hex[:8]
        self.path = self.root / f"{name}.ipynb"
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)], metadata=kernel)
        nbformat.write(notebook, self.path)
        self._address = f"{self._url}lab/workspaces/{name}/tree/{self.path.name}?token={self._token}"
        self.reload()
        self.wait_until_idle()

    def reload(self) -> None:
        self.page.goto(self._address)
        self.page.locator(".jp-Notebook .jp-Cell").first.wait_for()
        self.page.evaluate("window.jupyterapp.restored.then(() => window.jupyterapp.shell.collapseLeft())")

    def open_launcher(self) -> None:
        self.page.goto(f"{self._url}lab/workspaces/{uuid.uuid4().hex[:8]}?token={self._token}")
        self.page.locator(".jp-Launcher").wait_for()

    def show_sidebar(self) -> Locator:
        self.command("nbfinetune:show-runs")
        return self.page.get_by_role("region", name="Fine-tuning runs")

    def row(self, name: str) -> Locator:
        return self.page.locator(".nbf-row", has=self.page.get_by_role("button", name=name, exact=True))

    def sources(self) -> list[str]:
        return self.page.evaluate(f"{_NOTEBOOK}.model.sharedModel.cells.map((cell) => cell.getSource())")

    def outputs(self, index: int) -> list[dict[str, Any]]:
        return self.page.evaluate(f"{_NOTEBOOK}.model.cells.get({index}).outputs.toJSON()")

    def command(self, name: str, **arguments: Any) -> None:
        self.page.evaluate("([n, a]) => { window.jupyterapp.commands.execute(n, a) }", [name, arguments])

    def kernel_status(self) -> str:
        return self.page.evaluate(f"{_NOTEBOOK}.sessionContext.session?.kernel?.status")

    def wait_until_idle(self) -> None:
        self.page.wait_for_function(
            f"{_NOTEBOOK}?.sessionContext?.session?.kernel?.status === 'idle'", polling=200
        )

    def start(self, index: int) -> None:
        """Runs a cell, and does not wait for it."""
        self.page.evaluate(f"{_NOTEBOOK}.content.activeCellIndex = {index}")
        self.command("notebook:run-cell")

    def run(self, index: int) -> str:
        """Runs a cell to its end, and returns what it printed."""
        self.page.evaluate(f"{_NOTEBOOK}.content.activeCellIndex = {index}")
        self.page.evaluate("window.jupyterapp.commands.execute('notebook:run-cell').then(() => null)")
        outputs = self.outputs(index)
        assert not [output for output in outputs if output["output_type"] == "error"], outputs
        return "".join("".join(output.get("text", "")) for output in outputs)

    def restart_kernel(self) -> None:
        self.page.evaluate(f"{_NOTEBOOK}.sessionContext.restartKernel()")
        self.wait_until_idle()

    def shut_down_kernel(self) -> None:
        self.page.evaluate(f"{_NOTEBOOK}.sessionContext.shutdown()")

    def save(self) -> dict[str, Any]:
        self.page.evaluate(f"{_NOTEBOOK}.context.save()")
        return json.loads(self.path.read_text())

    def field(self, label: str) -> Locator:
        return self.page.locator(".nbf-panel").get_by_label(label, exact=True)

    def button(self, label: str) -> Locator:
        return self.page.locator(".nbf button:visible", has_text=label)

    def line(self, title: str = "Loss", name: str = "train") -> dict[str, Any]:
        """The Plotly trace that the page's last view has drawn."""
        return self.page.evaluate(_POINTS, [title, name])

    def place_of(self, step: int, loss: float) -> tuple[float, float]:
        """Where the page has this point of the last loss chart."""
        chart = self.page.locator('figure[aria-label="Loss"] .nbf-canvas').last
        chart.scroll_into_view_if_needed()
        return chart.evaluate(
            """(canvas, [step, loss]) => {
                const { left, top } = canvas.querySelector(".nsewdrag").getBoundingClientRect();
                return [left + canvas._fullLayout.xaxis.d2p(step), top + canvas._fullLayout.yaxis.d2p(loss)];
            }""",
            [step, loss],
        )

    def wait_for_point(self, step: int) -> None:
        self.page.wait_for_function(f"({_POINTS})(['Loss', 'train'])?.x.includes({step})", polling=100)

    def wait_for_step(self, step: int) -> list[int]:
        """Until the loss curve reaches this step. Returns the steps that are drawn."""
        self.page.locator(".nbf-run").last.scroll_into_view_if_needed()
        self.page.wait_for_function(f"({_POINTS})(['Loss', 'train'])?.x.at(-1) >= {step}", polling=100)
        return self.line()["x"]
