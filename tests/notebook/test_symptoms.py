import time

import pytest

from nbfinetune.notebook.live.feed import Feed
from nbfinetune.notebook.live.still import as_text
from nbfinetune.runs.events import EventLog
from tests.notebook.written_run import WrittenRun


@pytest.fixture
def run():
    written = WrittenRun("ill")
    yield written
    written.end()


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([2.0, 1.0, 1.1, 1.2], "The eval loss is rising: 1 at step 2, 1.2 now"),
        ([1.0, 1.5, 2.0], "worse than before training"),
        ([2.0, 1.0, 1.05], None),
        ([2.0, 1.0, 1.2], "has begun to overfit"),
        ([2.0, 1.0, 1.001, 1.002], None),
        ([2.0, 1.0, 1.08, 1.05], None),
    ],
)
def test_an_eval_loss_that_rises_by_more_than_noise_is_named(run, losses, expected):
    for loss in losses:
        run.evaluate(loss)
        run.train(2, gpus=1)
    feed = Feed(run.folder)
    assert expected in as_text(feed) if expected else not feed.symptoms


def test_a_loss_of_zero_or_nan_is_named_for_as_long_as_it_lasts(run):
    feed, seen = Feed(run.folder), []
    for steps, loss in ((4, 0.0), (1, 0.0), (1, None), (1, 0.5)):
        run.train(steps, loss=loss)
        seen.append([text.split(":")[0].split(",")[0] for text in feed.poll()["status"]["symptoms"]])
    assert seen == [[], ["The loss is zero"], ["The loss is NaN"], []]


def test_a_gpu_is_starved_only_if_it_idles_during_training(run):
    def idle(since):
        gpus = [{"index": 0, "utilization": 95}, {"index": 1, "utilization": 18}]
        for second in range(40):
            EventLog(run.attempt.node_events(0)).write("hardware", time=since + second, gpus=gpus)

    idle(time.time() - 100)  # while it loaded
    run.train(3)
    assert not Feed(run.folder).symptoms
    idle(time.time() + 10)
    assert "it works about 20% of the time" in Feed(run.folder).symptoms["starved"]
