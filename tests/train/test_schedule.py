"""Which rows a step has, and how they are shared and cut."""

from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nbfinetune.plan.memory.budget import MemoryBudget
from nbfinetune.plan.schedule import Schedule, epoch_units
from nbfinetune.train.cutting import balance, cut

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
seeded = settings.get_profile("seeded")
lengths = st.lists(st.integers(1, 100), min_size=1, max_size=60)


def test_each_epoch_has_every_row_once_in_an_order_of_its_own():
    schedule = Schedule(range(10), global_batch=4, seed=1)
    steps = [schedule.rows(step) for step in range(6)]
    assert [len(rows) for rows in steps] == [4, 4, 2, 4, 4, 2]
    first, second = ([row for rows in epoch for row in rows] for epoch in (steps[:3], steps[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


@seeded
@given(lengths, st.booleans(), st.integers(1, 7), st.integers(0, 3), st.integers(4, 40))
def test_the_estimate_weighs_the_very_steps_that_are_trained(sizes, packing, batch, first, last):
    sizes = np.array(sizes)
    schedule = Schedule(epoch_units(sizes, packing, 100), batch, 1, first)
    halves = [-(-sizes[schedule.rows(step)].sum() // 2) for step in range(first, last)]
    assert schedule.tokens(sizes, last, ranks=2) == halves


def test_the_order_of_rows_never_changes_since_stored_runs_resume_on_it():
    assert Schedule(range(10), 10, seed=42).rows(1) == [3, 1, 2, 9, 5, 0, 6, 8, 7, 4]
    assert Schedule(range(10), 4, seed=None).rows(1) == [4, 5, 6, 7]


@seeded
@given(lengths)
def test_packs_hold_every_row_once_and_no_two_could_be_one(sizes):
    packs = epoch_units(np.array(sizes), packing=True, max_length=100)
    assert sorted(row for pack in packs for row in pack) == list(range(len(sizes)))
    totals = sorted(sum(sizes[row] for row in pack) for pack in packs)
    assert totals[-1] <= 100
    assert len(totals) == 1 or totals[0] + totals[1] > 100


@seeded
@given(lengths, st.integers(1, 8))
def test_ranks_differ_by_no_more_than_one_row_of_tokens(sizes, ranks):
    shares = balance(sizes, ranks)
    assert sorted(row for share in shares for row in share) == list(range(len(sizes)))
    totals = [sum(sizes[row] for row in share) for share in shares]
    assert max(totals) - min(totals) <= max(sizes)


@seeded
@given(lengths, st.integers(0, 500))
def test_a_piece_is_within_the_limit_or_is_one_row(sizes, limit):
    pieces = cut(sizes, limit)
    assert sorted(row for piece in pieces for row in piece) == list(range(len(sizes)))
    assert all(len(piece) == 1 or 0 < sum(sizes[row] for row in piece) <= limit for piece in pieces)


def test_with_less_memory_a_step_is_first_cut_and_then_recomputed():
    ample = MemoryBudget(
        60 << 30, True, layers=28, kept=72_000, kept_fixed=0, stream=6144, logits=256_000, scratch=0
    )
    choices = []
    for budget in (ample, replace(ample, free=6 << 30), replace(ample, free=1 << 30)):
        tokens = budget.batch_tokens
        choices.append((tokens, budget.recomputed(tokens)))
        assert budget.need(*choices[-1]) <= budget.free
    assert choices[0] == (16384, 0)
    assert choices[1][0] < 4000 and choices[1][1] == 0
    assert choices[2][1] > 20
