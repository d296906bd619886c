"""Runs the workshop as Binder would: on one core, in a real JupyterLab server's kernels.

    python benchmarks/workshop.py [LESSON_NUMBER ...]

Prints each lesson's slowest cell, and the peak memory of the server, the kernel and all workers together.
Lesson 5 gets a file of 500-token rows. Linux only. Run it on an idle machine, with the model downloaded.
"""

import argparse
import contextlib
import csv
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import nbformat
import psutil
import requests
from jupyter_client import BlockingKernelClient

LESSONS = sorted(Path(__file__).parents[1].glob("notebooks/workshop/*.ipynb"))
WORDS = "the bread is warm and we bake it each day with salt water flour in our old oven".split()  # noqa: SIM905


def _module(process: psutil.Process) -> str:
    words = process.cmdline()
    return words[words.index("-m") + 1]


class Meter:
    """Counts every process that has this home, since runs detach themselves."""

    def __init__(self, home: str) -> None:
        self._home, self._ours = home, dict[psutil.Process, bool]()
        self.peak = self.peak_anonymous = 0
        self.at_peak: list[tuple[str, int]] = []
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            shares, anonymous = {}, 0
            for process in psutil.process_iter():
                with contextlib.suppress(psutil.Error, OSError, KeyError):
                    if process not in self._ours:
                        self._ours[process] = process.environ().get("NBFINETUNE_HOME") == self._home
                    if self._ours[process]:
                        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
                        sizes = {line.split()[0]: int(line.split()[1]) * 1024 for line in lines}
                        shares[process], anonymous = sizes["Pss:"], anonymous + sizes["Pss_Anon:"]
            self.peak_anonymous = max(self.peak_anonymous, anonymous)
            if sum(shares.values()) > self.peak:
                self.peak = sum(shares.values())
                with contextlib.suppress(psutil.Error, ValueError):
                    self.at_peak = [
                        (_module(each), size // 10**6) for each, size in shares.items() if size > 1e7
                    ]
            time.sleep(0.2)


def write_long_rows(path: Path) -> None:
    draw = random.Random(0)  # each word is one token, and the template adds about 30
    rows = [[" ".join(draw.choices(WORDS, k=length)) for length in (70, 400)] for _ in range(24)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["question", "answer"], *rows])


@contextlib.contextmanager
def server(folder: Path, token: str) -> Iterator[str]:
    env = os.environ | {
        "NBFINETUNE_HOME": str(folder / "home"),
        "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
    }
    env |= {"JUPYTER_TOKEN": token, "CUDA_VISIBLE_DEVICES": ""}
    command = ["taskset", "-c", str(max(os.sched_getaffinity(0))), sys.executable, "-P", "-m", "jupyterlab"]
    command += ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    log = folder / "jupyter.log"
    with log.open("w") as output, subprocess.Popen(command, cwd=folder, env=env, stderr=output) as process:
        try:
            while "is running at" not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)
            yield json.loads(next(folder.glob("runtime/jpserver-*.json")).read_text())["url"]
        finally:
            process.terminate()


def run_lesson(lesson: Path, folder: Path, url: str, token: str, show: bool) -> list[float]:
    """The seconds that each cell took."""

    def output(message: dict) -> None:
        content = message["content"]
        if show and (text := content.get("text") or content.get("data", {}).get("text/plain")):
            shown[message["parent_header"].get("msg_id"), "text" in content and text] = text

    login, seconds, shown = {"Authorization": f"token {token}"}, [], {}
    name = requests.post(f"{url}api/kernels", headers=login, timeout=120).json()["id"]
    kernel = BlockingKernelClient(connection_file=str(folder / "runtime" / f"kernel-{name}.json"))
    kernel.load_connection_file()
    kernel.start_channels(hb=False)  # a kernel that is still starting has no heartbeat
    kernel.wait_for_ready(120)
    for cell in nbformat.read(lesson, 4).cells:
        if cell.cell_type == "code":
            began = time.monotonic()
            reply = kernel.execute_interactive(cell.source, output_hook=output)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
            seconds.append(time.monotonic() - began)
    kernel.stop_channels()
    requests.delete(f"{url}api/kernels/{name}", headers=login, timeout=120)
    print(*shown.values(), sep="\n", end="\n" * show)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lessons", nargs="*", type=int, default=range(1, len(LESSONS) + 1))
    parser.add_argument("--show", action="store_true", help="print what the cells show")
    options, token = parser.parse_args(), secrets.token_hex()
    with tempfile.TemporaryDirectory() as scratch, server(folder := Path(scratch), token) as url:
        write_long_rows(folder / "my-data.csv")
        meter = Meter(str(folder / "home"))
        for number in options.lessons:
            meter.peak = meter.peak_anonymous = 0
            seconds = run_lesson(LESSONS[number - 1], folder, url, token, options.show)
            print(
                f"{LESSONS[number - 1].stem}: {sum(seconds):.0f} s, slowest cell {max(seconds):.0f} s, peak "
                f"{meter.peak / 1e9:.2f} GB, of which {meter.peak_anonymous / 1e9:.2f} not backed by files\n"
                f"    MB at the peak: {meter.at_peak}",
                flush=True,
            )


if __name__ == "__main__":
    main()
