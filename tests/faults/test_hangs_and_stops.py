"""A rank hangs, or the user stops the run."""

import pytest

from nbfinetune import InputError, RunError
from nbfinetune.notebook.live.feed import Feed
from nbfinetune.notebook.live.still import as_text
from nbfinetune.runs.events import History
from nbfinetune.runs.folder import RunFolder
from tests.cluster.slurm import at_work, ranks_of
from tests.faults.runs import all_gone, family, saved_steps
from tests.training import notes, wait_until, waiting_for, weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("how", "rank", "shown"),
    [
        ("sleep", 1, 'time.sleep(fault.get("seconds", 600))'),
        ("spin", 0, "in spin"),
        ("hold_the_gil", 1, "in hold_the_gil"),
        ("wait", 1, "does not answer. It was last seen at"),
    ],
)
def test_a_rank_that_hangs_is_named_with_its_stack_and_the_timeout_ends_the_run(faults, how, rank, shown):
    faults.arm(how, rank)
    run = faults.until_struck(faults.start(train__ddp_timeout=16))
    processes = family(run)
    if how == "wait":
        at_work(ranks_of(run.folder)[rank]).suspend()
    wait_until(lambda: shown in notes(run) or run.error)
    assert run.status == "running"
    assert f"Rank {rank} has held the run up" in notes(run)
    assert "has held the run up" in as_text(Feed(RunFolder(run.folder)))
    with pytest.raises(
        RunError, match=f"Rank {rank} has held the run up for .* so the run was ended"
    ) as raised:
        run.wait()
    assert shown in str(raised.value)
    assert all_gone(processes)
    if how == "sleep":
        faults.check_ends_well(run)


@pytest.mark.cold
def test_a_stop_at_any_phase_leaves_no_process_and_loses_nothing(home, faults):
    def stop(run):
        processes = family(run)
        run.stop(wait=False)
        faults.lift()
        run.stop()
        assert run.status == "stopped" and all_gone(processes)

    def until_phase(run, phase):
        history, attempt = History(RunFolder(run.folder)), len(RunFolder(run.folder).attempts())
        events = list(history.first_events)
        wait_until(
            lambda: (
                events.extend(history.update())
                or any((event["attempt"], event.get("phase")) == (attempt, phase) for event in events)
            )
        )
        return run

    stop(run := faults.start("early", compute__setup=waiting_for(home / "runs/early/requests/stop-1")))
    with pytest.raises(InputError, match="Resume it first"):
        run.merge()
    for phase in ("tokenising", "loading"):
        before = saved_steps(run)
        faults.arm("wait", rank=0, step=1)  # in case the run is quicker than the stop, which rank 0 reads
        stop(until_phase(run.resume(), phase))
        assert saved_steps(run) in (before, [max(before, default=0) + 1])

    reached = max(saved_steps(run), default=0) + 3
    faults.arm("wait", rank=0, step=3)
    stop(faults.until_struck(run.resume()))
    assert saved_steps(run) == [reached] and weights(run.output)

    faults.arm("wait", rank=0, opening="checkpoint-10/trainer_state.json")
    stop(faults.until_struck(run.resume()))
    assert saved_steps(run)[-1] == 11
    faults.check_ends_well(run)


def test_a_stop_waits_for_a_checkpoint_that_takes_over_a_minute(faults):
    faults.arm("wait", rank=0)
    run = faults.until_struck(faults.start())
    processes = family(run)
    run.stop(wait=False)
    faults.arm("sleep", rank=0, opening="checkpoint-8/trainer_state.json", seconds=70)
    run.stop()
    assert (run.status, saved_steps(run)[-1]) == ("stopped", 8)
    assert "Rank 0 has held the run up" in notes(run)
    assert all_gone(processes)
