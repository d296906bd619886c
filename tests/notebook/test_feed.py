import base64
import io
import itertools
import json
import subprocess
import sys

import pytest
from PIL import Image

from nbfinetune import Run
from nbfinetune.notebook.live.feed import Feed
from nbfinetune.notebook.live.still import still_bundle
from nbfinetune.notebook.live.view import show
from nbfinetune.runs.events import EventLog
from nbfinetune.supervisor.devices import Sampler
from nbfinetune.supervisor.nodes import Node
from tests.notebook.written_run import WrittenRun


@pytest.fixture
def written():
    run = WrittenRun("written", max_steps=20_000)
    yield run
    run.end()


def test_an_update_to_a_long_run_holds_only_what_is_new(written):
    written.train(10_000, gpus=2)
    feed = Feed(written.folder)
    assert feed.poll() is None
    written.train(1, gpus=2)
    assert [event["kind"] for event in feed.poll()["events"]] == ["metrics", "hardware"]


def test_a_sketch_is_small_and_only_of_a_long_run(written):
    written.train(4000)
    assert not Feed(written.folder, may_sketch=True).from_start()["sketch"]
    written.train(16_000)
    sketch, whole = (Feed(written.folder, may_sketch).from_start() for may_sketch in (True, False))
    assert sketch["sketch"] and not whole["sketch"]
    assert len(json.dumps(sketch)) < 300_000 < len(json.dumps(whole))


def test_a_sketch_has_every_evaluation_the_latest_steps_and_all_that_come_later(written):
    for count in range(7):
        written.train(1001)
        written.evaluate(count)
    feed = Feed(written.folder, may_sketch=True)
    assert feed.is_sketch and set(range(6900, 7008)) < set(feed.history.rows)
    assert feed.charts()[0].lines[2].y == list(range(7))
    written.train(7000)
    assert [e["step"] for e in feed.poll()["events"] if e["kind"] == "metrics"] == list(range(7008, 14_008))
    steps = feed.charts()[0].lines[0].x
    assert len(steps) <= 1001 and max(after - before for before, after in itertools.pairwise(steps)) < 40


@pytest.mark.parametrize("turns", [2, 3, 5])
def test_a_sketch_has_each_of_the_metrics_that_are_logged_in_turns(written, turns):
    for line in range(2000 * turns + 400):
        written.log.write("metrics", step=line // turns, **{f"metric {line % turns}": 1.0})
    feed = Feed(written.folder, may_sketch=True)
    assert feed.is_sketch
    for turn in range(turns):
        assert sum(f"metric {turn}" in row for row in feed.history.rows.values()) > 1500 / turns


def test_the_still_of_a_long_noisy_run_is_small_and_keeps_every_evaluation(written):
    for _ in range(7):
        written.train(2001, gpus=8)
        written.evaluate(1.0)
    feed = Feed(written.folder)
    train, _, evaluation = feed.charts()[0].lines
    assert len(train.x) <= 1001 and train.x[-1] == 14_007
    assert evaluation.x == [2001 * n for n in range(1, 8)]
    assert len(json.dumps(still_bundle(feed, "key"))) < 100_000


def test_a_resumed_run_drops_the_steps_past_its_checkpoint(written):
    written.train(10)
    feed = Feed(written.folder)
    written.end("failed", "killed")
    written.begin(6)
    written.train(2, loss=9.0)
    feed.poll()
    train = feed.charts()[0].lines[0]
    assert train.x == list(range(1, 9)) and train.y[-2:] == [9.0, 9.0]


@pytest.mark.parametrize("loss", [None, 0.0, 1e-30, 3e38])
@pytest.mark.parametrize("steps", [1, 3])
def test_a_loss_that_is_nan_flat_or_huge_can_be_drawn(written, loss, steps):
    written.train(steps, loss=loss, grad_norm=loss)
    bundle = still_bundle(Feed(written.folder), "key")
    assert Image.open(io.BytesIO(base64.b64decode(bundle["image/png"]))).width == 900
    assert ("loss NaN" in bundle["text/plain"]) == (loss is None)


def test_with_no_kernel_a_run_shows_as_a_text_progress_bar(written, capsys):
    written.train(5000, loss=0.25)
    show(Run("written"))
    expected = (
        "written: training  [#####...............] step 5,000 of 20,000  about 500 min left  loss 0.25\n"
    )
    assert capsys.readouterr().out == expected


def test_the_plotly_figure_has_every_point(written):
    assert not Run("written").figure().data
    written.evaluate(2.0, eval_accuracy=0.5)
    written.train(3000, gpus=2)
    figure = Run("written").figure()
    assert list(figure.data[0].y) == list(Run("written").metrics.loss.dropna())
    assert {"smoothed", "eval", "accuracy", "learning rate", "GPU 1"} < {trace.name for trace in figure.data}


def test_a_long_runs_hardware_is_thinned_but_the_notes_among_it_are_kept(written):
    for count in range(5):
        written.train(1001, gpus=1)
        EventLog(written.attempt.node_events(0)).note(f"note {count}")
    events = Feed(written.folder).from_start()["events"]
    assert [event["text"] for event in events if event["kind"] == "note"] == [f"note {n}" for n in range(5)]
    times = [event["time"] for event in events if event["kind"] == "hardware"]
    assert 500 < len(times) <= 1001 and times[-1] - times[0] > 5003


def test_a_sample_taken_after_the_ranks_have_ended_is_no_point_on_a_chart(written):
    written.train(2)
    EventLog(written.attempt.node_events(0)).write("hardware", **Sampler([], Node()).sample([]))
    charts = {chart.title: chart for chart in Feed(written.folder).charts()}
    assert charts["RAM (GiB)"].lines[0].y == [2, 2]


def test_showing_a_run_does_not_wait_for_the_recipes_schema(written):
    written.train(3)
    script = f"""
import sys, nbfinetune
from nbfinetune.notebook.live import view
view.view_of(nbfinetune.Run({written.name!r})).refresh(now=True)
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "nbfinetune.notebook.live.feed" in loaded and "nbfinetune.recipe" not in loaded
