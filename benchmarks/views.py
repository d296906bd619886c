"""Times the views in real JupyterLab and Chromium, on runs whose events are written here.

    PYTHONPATH=. python benchmarks/views.py

Each time is from the click, or from the event's writing, until the page has drawn it.
"""

import contextlib
import os
import secrets
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from playwright.sync_api import sync_playwright

from nbfinetune.notebook.live.feed import Feed
from tests.notebook.conftest import jupyter_lab, link_labextension
from tests.notebook.lab import Lab
from tests.notebook.written_run import SPIKE, WrittenRun, long_run_with_a_spike, plant_rows

LONG, RUNS, REPEATS = 100_000, 500, 5
PAUSE = 2  # seconds from a page's loading, or from another chart, to the opening
DRAWN = """([run, step]) => [...document.querySelectorAll(".nbf-run")].some((view) =>
    view.querySelector(".nbf-name").textContent === run
    && view.querySelector(".nbf-canvas")?.data?.[0].x.at(-1) >= step)"""
WHOLE = f"document.querySelector('.nbf-canvas')?.data?.[0].x.includes({SPIKE})"


@contextlib.contextmanager
def open_lab(root: Path) -> Iterator[Lab]:
    root.mkdir()
    with jupyter_lab(root, token := secrets.token_hex()) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        yield Lab(browser.new_page(viewport={"width": 1280, "height": 1400}), url, token, root)


def written(name: str, steps: int) -> WrittenRun:
    """With a hardware sample at each step, which is more than a real run has."""
    if steps > SPIKE:
        return long_run_with_a_spike(name, steps, gpus=1)
    run = WrittenRun(name, max_steps=2 * steps)
    run.train(steps, gpus=1)
    return run


def seconds(lab: Lab, act: Callable[[], object], condition: str, argument: object = None) -> float:
    began = time.perf_counter()
    act()
    lab.page.wait_for_function(condition, arg=argument, polling=20)
    return time.perf_counter() - began


def report(what: str, times: list[float]) -> None:
    print(
        f"| {what} | {statistics.median(times):.3g} | {max(times):.3g} | {os.getloadavg()[0]:.1f} |",
        flush=True,
    )


def opening(lab: Lab, act: Callable[[], object], run: WrittenRun) -> tuple[float, float]:
    """Until the chart is there, and until it has every step."""
    drawn = seconds(lab, act, DRAWN, [run.name, run.step])
    return drawn, drawn + seconds(lab, lambda: None, WHOLE if run.step > SPIKE else "true")


def report_openings(what: str, times: list[tuple[float, float]]) -> None:
    report(what, [drawn for drawn, _ in times])
    report("... and has every step", [whole for _, whole in times])


def open_tab(lab: Lab, run: WrittenRun) -> tuple[float, float]:
    lab.command("application:close-all")
    return opening(lab, lambda: lab.command("nbfinetune:open", names=[run.name]), run)


def open_cell(lab: Lab, run: WrittenRun, after: WrittenRun | None = None) -> tuple[float, float]:
    lab.open(*(f"import nbfinetune\nnbfinetune.Run({each.name!r})" for each in (after or run, run)))
    if after:
        seconds(lab, lambda: lab.run(0), DRAWN, [after.name, after.step])
        lab.command("notebook:clear-all-cell-outputs")
    time.sleep(PAUSE)
    taken = opening(lab, lambda: lab.start(1), run)
    lab.shut_down_kernel()
    return taken


def updates(lab: Lab, run: WrittenRun) -> None:
    open_tab(lab, run)
    delays, costs, feed, steps = [], [], Feed(run.folder), run.step
    for n in range(20):
        time.sleep(0.3 + n * 0.02)  # so that the events fall all over the polling's period
        delays.append(seconds(lab, lambda: run.train(1, gpus=1), DRAWN, [run.name, run.step + 1]))
        began = time.perf_counter()
        feed.poll()
        costs.append(time.perf_counter() - began)
    report(f"A new step reaches the chart, after {steps:,}", delays)
    report(f"The server's work for that, after {steps:,}", costs)


def clicks(lab: Lab, runs: list[WrittenRun]) -> None:
    times, shown = [], "document.querySelector('.nbf-step-rows td.nbf-text + td')?.textContent === 'planted'"
    for run in runs:
        plant_rows(run, "planted")
        open_tab(lab, run)
        time.sleep(PAUSE)
        times.append(seconds(lab, lambda: lab.page.mouse.click(*lab.place_of(SPIKE, 50)), shown))
    report(f"A click on a spike shows its row, among {LONG:,} steps", times)


def listing(lab: Lab, home: Path) -> None:
    first, later = [], []
    everything = f"document.querySelectorAll('.nbf-row').length === {RUNS}"
    sample = written("sample", 1000)
    sample.end()
    aside = sample.folder.path.rename(home / "sample")
    for repeat in range(REPEATS):
        # New names each time, so that the server has nothing in its memory.
        for n in range(RUNS):
            shutil.copytree(aside, home / "next" / f"run-{repeat}-{n}", copy_function=os.link)
        (home / "runs").rename(home / f"old-{repeat}")
        lab.show_sidebar().get_by_text("There are no runs").wait_for()
        for times in (first, later):
            lab.page.evaluate("window.jupyterapp.shell.collapseLeft()")
            if times is first:
                (home / "next").rename(home / "runs")
                times.append(seconds(lab, lab.show_sidebar, everything))
            else:
                fetch = "fetch(window.jupyterapp.serviceManager.serverSettings.baseUrl + 'nbfinetune/runs')"
                times.append(
                    seconds(
                        lab,
                        lambda f=fetch: lab.page.evaluate(f"{f}.then((r) => r.json()).then(() => 0)"),
                        "true",
                    )
                )
    report(f"{RUNS} runs of 1,000 steps are listed in the sidebar", first)
    report("Each later look at them", later)


def main(work: Path) -> None:
    for name in (
        "IPYTHONDIR",
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_DATA_DIR",
        "JUPYTER_RUNTIME_DIR",
        "NBFINETUNE_HOME",
    ):
        os.environ[name] = str(work / name.lower())
    link_labextension()
    short, longs = written("short", 100), [written(f"long-{n}", LONG) for n in range(4 * REPEATS)]
    print("| What | Median, s | Slowest, s | Load |\n|---|---|---|---|")
    with open_lab(work / "notebooks") as lab:
        cold = []
        for run in longs[:REPEATS]:
            lab.open_launcher()
            time.sleep(PAUSE)
            cold.append(open_tab(lab, run))
        report_openings(f"A run of {LONG:,} steps opens, as a page's first chart", cold)
        report_openings(
            "The same, once the page has plotly.js",
            [open_tab(lab, run) for run in longs[REPEATS : 2 * REPEATS]],
        )
        clicks(lab, longs[:REPEATS])
        updates(lab, short)
        updates(lab, longs[0])
        in_cells = [open_cell(lab, run) for run in longs[2 * REPEATS : 3 * REPEATS]]
        report_openings("It opens in a cell, as a page's and a kernel's first chart", in_cells)
        in_cells = [open_cell(lab, run, after=short) for run in longs[3 * REPEATS :]]
        report_openings("The same, after another chart", in_cells)
        for run in (short, *longs):
            run.end()
        listing(lab, Path(os.environ["NBFINETUNE_HOME"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
