"""Which rows are trained, and how often: the default hold-out, `exclude`, and mixed sources."""

import collections

import pandas
import pytest

from nbfinetune import InputError
from nbfinetune.recipe.exclude import row_ids
from tests.data.conftest import assistant, chat, user, write_lines
from tests.training import recipe


def sums(count, start=0):
    return [{"prompt": f"{n}+1", "completion": str(n + 1)} for n in range(start, start + count)]


@pytest.mark.parametrize(
    ("rows", "keys", "held"), [(499, {}, 0), (500, {}, 25), (4400, {}, 200), (500, {"eval": 0}, 0)]
)
def test_rows_are_held_out_by_default_when_there_are_enough(see, rows, keys, held):
    seen = see(sums(rows), **keys)
    assert (seen["train_rows"], seen["eval_rows"]) == (rows - held, held)
    assert seen.noted("To train on all rows") == bool(held)


def test_the_default_takes_no_row_of_a_rare_label(see):
    rows = [{"text": f"row {n}", "label": f"rare {n // 2}" if n < 400 else "usual"} for n in range(600)]
    assert 0 < see(rows, top={"task": "classify"})["eval_rows"] < 20


@pytest.mark.parametrize("names", [["a.jsonl:2"], "a.jsonl:2", 2, pandas.DataFrame({"line": [2]})], ids=str)
def test_a_row_is_left_out_by_its_line(see, tmp_path, names):
    seen = see(str(write_lines(tmp_path / "a.jsonl", sums(3))), exclude=names)
    assert seen.answers == ["1", "3"] and seen.noted("Left out 1 row")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jsonl:4"], "no row of the data starts at a.jsonl:4"),
        (["1"], "could be in"),
        (["a.jsonl:1", "b.jsonl:1"], "leaves no row"),
        (["first"], "does not name a row"),
    ],
)
def test_an_exclusion_that_is_not_clear_is_refused(see, tmp_path, names, message):
    files = [str(write_lines(tmp_path / f"{name}.jsonl", sums(1, n))) for n, name in enumerate("ab")]
    with pytest.raises(InputError, match=message):
        see(files, exclude=names)


def test_a_row_that_was_mended_is_trained_again(see, tmp_path):
    seen = see(str(write_lines(tmp_path / "a.jsonl", sums(2))), exclude=["a.jsonl:1#0123456789ab"])
    assert seen.answers == ["1", "2"] and seen.warned("have been changed or removed")


def test_a_comma_in_a_files_name_does_not_split_it():
    assert row_ids("old, and new.csv:3, data,2.csv:4,5") == ["old, and new.csv:3", "data,2.csv:4", "5"]


def test_chat_and_plain_text_mix(see):
    seen = see([{"source": [chat(user("Hi"), assistant("Hello"))]}, {"source": [{"text": "A story."}]}])
    assert seen["task"] == "chat" and seen.answers[0] == "Hello" and seen.answers[1].startswith("A story.")
    assert "user" in seen.texts[0] and "user" not in seen.texts[1]


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_weights_are_shares_of_an_epoch_through_a_resume(ranks, tiny_model, tmp_path, processes):
    parts = [
        {"source": str(write_lines(tmp_path / "many.jsonl", sums(12))), "weight": 3},
        {"source": str(write_lines(tmp_path / "few.jsonl", sums(2, 50))), "weight": 2},
    ]
    keys = {"data__source": parts, "train__max_steps": None, "compute__processes": processes}
    rows = ranks.resume(ranks.train(recipe(tiny_model, "any", **keys), stop_after=2)).rows
    times = collections.Counter(zip(rows.file.str.rpartition("/")[2], rows.line, strict=True))
    assert times == {("many.jsonl", n): 1 for n in range(1, 13)} | {("few.jsonl", n): 4 for n in (1, 2)}
