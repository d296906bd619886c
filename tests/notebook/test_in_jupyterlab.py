import json
import re
import shutil
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect

from nbfinetune import Run
from nbfinetune.notebook.live.feed import Feed
from nbfinetune.runs.events import EventLog
from nbfinetune.runs.files import write_json
from nbfinetune.runs.folder import RunFolder
from tests.notebook.written_run import SPIKE, WrittenRun, long_run_with_a_spike

pytestmark = pytest.mark.slow

LOAD = "%load_ext nbfinetune\nimport os, sys, time, nbfinetune"
ASK_THE_REGISTERED_MODEL = """
import json, sys, mlflow
mlflow.set_tracking_uri(sys.argv[1])
model = mlflow.pyfunc.load_model("models:/helper/1")
print(json.dumps(model.predict({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4})[0]))
"""


def state(lab):
    return lab.page.locator(".nbf-state").last


def test_the_panel_trains_on_two_ranks_and_the_registered_model_answers(lab, tiny_model, chats):
    shutil.copy(chats, lab.root / "chats.jsonl")
    lab.open(
        f"{LOAD}\ndel os.environ['NBFINETUNE_TRACKING']\npanel = nbfinetune.Panel()\npanel",
        "merged = panel.run.merge()\nversion = panel.run.register('helper')",
        "print(version.tracking_uri, (merged / 'config.json').exists(), 'torch' in sys.modules)",
    )
    lab.run(0)
    lab.button("Start").click()
    expect(lab.page.get_by_role("alert")).to_contain_text("Choose a dataset")

    typed = {"Base model": str(tiny_model), "Dataset": "chats.jsonl", "Run name": "picked"}
    for label, text in {**typed, "LoRA rank": "4", "Steps": "1000000", "Eval data": "4"}.items():
        lab.field(label).fill(text)
    lab.field("GPUs").select_option("0 (CPU)")
    lab.field("CPU ranks").fill("2")
    expect(lab.page.locator(".nbf-cell pre")).to_contain_text("processes: 2")
    lab.button("Copy").click()
    assert lab.page.evaluate("navigator.clipboard.readText()").startswith("%%finetune run --name picked\n")

    lab.button("Preview data").click()
    first_answer = json.loads(chats.read_text().splitlines()[0])["messages"][-1]["content"]
    expect(lab.page.locator(".nbf-panel")).to_contain_text(first_answer)

    lab.button("Start").click()
    seen = lab.wait_for_step(1)[-1]
    assert lab.wait_for_step(seen + 1)[-1] > seen
    assert Run("picked").status == "running"  # it is endless, so that no machine is too quick for this

    lab.button("Stop").click()
    lab.run(1)
    tracking_uri, merged, torch_in_kernel = lab.run(2).split()
    assert (merged, torch_in_kernel) == ("True", "False")
    expect(state(lab)).to_have_text("stopped")
    expect(lab.button("Start")).to_be_enabled()
    run = Run("picked")
    losses = run.metrics.set_index("step").loss
    drawn = lab.wait_for_step(losses.index[-1])
    assert drawn[0] == 1 and lab.line()["y"] == list(losses[drawn])
    assert lab.line(name="eval")["y"] == list(run.metrics.eval_loss.dropna())
    assert json.loads(RunFolder(run.folder).plan_file.read_text())["world_size"] == 2
    assert json.loads((run.output / "adapter_config.json").read_text())["r"] == 4
    still = lab.save()["cells"][0]["outputs"][-1]["data"]
    assert "picked: stopped" in "".join(still["text/plain"]) and "image/png" in still

    command = [sys.executable, "-c", ASK_THE_REGISTERED_MODEL, tracking_uri]
    asked = subprocess.run(command, capture_output=True, text=True, cwd=lab.root)
    assert asked.returncode == 0, asked.stderr
    reply = json.loads(asked.stdout.splitlines()[-1])
    assert reply["choices"][0]["message"]["role"] == "assistant"
    assert reply["usage"]["completion_tokens"] > 0


def test_after_a_kernel_restart_the_run_shows_its_whole_curve_and_goes_on(plain_lab, tiny_model, chats):
    lab = plain_lab
    recipe = f"model: {tiny_model}\ndata: {chats}\ntrain: {{max_steps: 1000000}}"
    lab.open(LOAD, f"%%finetune --name long\n{recipe}", "nbfinetune.Run('long')")
    lab.run(0)
    lab.run(1)
    before = lab.wait_for_step(5)[-1]

    lab.restart_kernel()
    lab.run(0)
    lab.run(2)
    expect(lab.page.locator(".jp-Cell").nth(2).locator(".nbf-run")).to_be_visible()
    after = lab.wait_for_step(before + 1)
    assert after[0] == 1
    assert lab.wait_for_step(after[-1] + 1)[-1] > after[-1]

    lab.button("Stop").last.click()
    expect(state(lab)).to_have_text("stopped")
    metrics = Run("long").metrics
    assert list(metrics.step) == list(range(1, len(metrics) + 1))
    drawn = lab.wait_for_step(len(metrics))
    assert lab.line()["y"] == [metrics.loss[step - 1] for step in drawn]


def test_a_view_updates_in_a_busy_kernel_is_saved_as_a_picture_and_survives_a_reload(plain_lab):
    lab = plain_lab
    run, other = WrittenRun("shown"), WrittenRun("other")
    run.train(10, gpus=2)
    other.end()
    lab.open(
        LOAD,
        "display(nbfinetune.Run('other'), nbfinetune.Run('shown'))\n"
        "while not os.path.exists('enough'): time.sleep(0.1)",
    )
    lab.run(0)
    lab.start(1)
    lab.wait_for_step(10)
    run.train(10, gpus=2)
    lab.wait_for_step(20)
    assert lab.kernel_status() == "busy"
    expect(lab.page.locator(".nbf-progress").last).to_have_text("step 20 of 100 · about 3 min left")
    assert len(lab.line("GPU utilisation", "GPU 1")["y"]) == 20
    assert lab.line(name="smoothed")["y"] == pytest.approx(Feed(run.folder).charts()[0].lines[1].y)

    (lab.root / "enough").touch()
    lab.wait_until_idle()
    markup = '<img class="planted" src="x">'
    run.log.note(markup, "warning")
    run.train(10, gpus=2)
    run.evaluate(1.0, eval_accuracy=0.5, eval_confusion={"labels": [markup, "b"], "counts": [[3, 1], [0, 4]]})
    run.end("failed", f"ValueError: {markup}", markup)
    expect(lab.page.locator(".nbf-error").last).to_have_text(f"ValueError: {markup}")
    expect(lab.page.locator(".nbf-confusion td")).to_have_text(["3", "1", "0", "4"])
    expect(lab.page.locator(".nbf-still").last).to_contain_text("shown: failed")
    expect(lab.page.locator(".nbf-still").last).to_be_hidden()
    assert lab.page.locator(".planted").count() == 0
    assert lab.large_messages == 1  # plotly.js, once for both views

    still = lab.save()["cells"][1]["outputs"][-1]["data"]
    assert "step 30 of 100" in "".join(still["text/plain"]) and "image/png" in still
    assert lab.path.stat().st_size < 100_000

    lab.reload()
    expect(lab.page.locator(".nbf-run")).to_have_count(2)
    assert lab.wait_for_step(30) == list(range(1, 31))
    assert lab.large_messages == 2

    run.begin(25)  # a resume, from a checkpoint before the last step seen
    run.train(10, loss=9.0)
    assert lab.wait_for_step(35) == list(range(1, 36))
    assert lab.line()["y"][25:] == [9.0] * 10
    run.end()

    lab.shut_down_kernel()
    lab.reload()
    expect(lab.page.get_by_alt_text("Training charts")).to_be_visible()


def test_a_long_run_draws_few_points_keeps_its_spike_and_fits_a_narrow_dark_pane(lab):
    long_run_with_a_spike("long").end()
    lab.open(f"{LOAD}\ndisplay(nbfinetune.Panel(), nbfinetune.Run('long'))")
    lab.run(0)
    lab.wait_for_step(20_000)
    lab.wait_for_point(SPIKE)
    assert len(lab.line()["x"]) <= 1002

    loss = lab.page.get_by_label("Loss", exact=True).locator(".nbf-canvas")
    box = loss.bounding_box()
    lab.page.mouse.move(box["x"] + 300, box["y"] + 100)
    lab.page.mouse.down()
    lab.page.mouse.move(box["x"] + 318, box["y"] + 100, steps=3)
    lab.page.mouse.up()
    lab.page.wait_for_function("(plot) => plot.data[0].x[0] > 1", arg=loss.element_handle())
    zoomed = lab.line()["x"]
    assert zoomed == list(range(zoomed[0], zoomed[-1] + 1))  # every step is back

    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    lab.page.set_viewport_size({"width": 480, "height": 2000})
    lab.page.wait_for_function("(plot) => plot.layout.width < 400", arg=loss.element_handle())
    expect(loss.locator(".ytick text").first).to_have_css("fill", re.compile("srgb 1 1 1"))
    overflow = lab.page.locator(".nbf").evaluate_all("(all) => all.map((e) => e.scrollWidth - e.clientWidth)")
    assert overflow == [0, 0]


def test_a_kernel_sketches_a_long_run_while_it_is_busy_and_sends_every_step_afterwards(plain_lab):
    lab = plain_lab
    long_run_with_a_spike("sketched").end()
    busy = "import time\nwhile not os.path.exists('go'): time.sleep(0.1)"
    lab.open(f"{LOAD}\nimport os\ndisplay(nbfinetune.Run('sketched'))\n{busy}")
    lab.start(0)
    assert SPIKE not in lab.wait_for_step(20_000)
    (lab.root / "go").touch()
    lab.wait_for_point(SPIKE)
    assert SPIKE in lab.wait_for_step(20_000)


def test_a_run_on_a_cluster_shows_its_place_in_the_queue_and_every_node(plain_lab):
    lab = plain_lab
    run = WrittenRun("nodes")
    run.train(3)
    run.attempt.node_events(0).unlink()
    gpus = [{"index": 0, "utilization": 90, "memory_gib": 20, "total_gib": 80}]
    for node in (0, 1):
        use = {"cpu_percent": 5, "memory_gib": 2, "disk_mib_per_second": 1, "network_mib_per_second": node}
        EventLog(run.attempt.node_events(node)).write(
            "hardware", node=node, host=f"n{node}", gpus=gpus, **use
        )
    write_json(run.attempt.job, {"id": "7", "name": "nodes"})
    write_json(
        run.attempt.queue, {"state": "PENDING", "reason": "Priority", "since": 0, "asked": time.time()}
    )
    lab.open(f"{LOAD}\nos.environ['PATH'] = ''  # no squeue: the last answer stands\nnbfinetune.Run('nodes')")
    lab.run(0)
    expect(lab.page.locator(".nbf-run")).to_contain_text("Slurm job 7: pending (Priority)")
    for title, lines in {
        "Network": "n0 0.0 MiB/s\nn1 1.0 MiB/s",
        "GPU utilisation": "n0 GPU 0 90%\nn1 GPU 0 90%",
    }.items():
        expect(lab.page.locator(f'.nbf-plot[aria-label="{title}"] .nbf-values')).to_have_attribute(
            "title", lines
        )
    run.end()
