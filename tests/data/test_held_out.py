"""Training never sees what an eval row asks."""

import pytest
from transformers import AutoTokenizer

from nbfinetune.data.prepare import prepare
from nbfinetune.data.store import files as store
from nbfinetune.errors import InputError
from tests.data.conftest import assistant, chat, user


@pytest.fixture
def sides(frozen, model, tmp_path):
    """The training rows and the eval rows, as texts."""

    def split(rows, **keys):
        prepare(frozen(rows, **keys), model, tmp_path / "out", keys.get("max_length", 999))
        decode = AutoTokenizer.from_pretrained(model).decode
        return [
            [decode(ids) for batch in store.batches(path) for ids in batch["input_ids"].to_pylist()]
            for path in (tmp_path / "out/train.arrow", tmp_path / "out/eval.arrow")
        ]

    return split


def topics(texts):
    return {text.split("#")[1] for text in texts}


def asked(number):
    return f"#{number}#"


REPEATING = {
    "duplicates": lambda n, _: {"prompt": asked(n), "completion": "A"},
    "one question, several answers": lambda n, copy: {"prompt": asked(n), "completion": f"A{copy}"},
    "texts": lambda n, _: {"text": asked(n)},
    "one text, several labels": lambda n, copy: {"text": asked(n), "label": copy % 2},
    "pairs": lambda n, copy: {"prompt": asked(n), "chosen": "A", "rejected": f"B{copy}"},
    "chats that go on": lambda n, copy: chat(
        user(asked(n)), assistant("A"), *[user("More"), assistant("B")] * copy
    ),
    "chats after a greeting": lambda n, copy: chat(
        user("Hi"), assistant("Hi"), user(asked(n)), assistant(str(copy))
    ),
    "one prompt for all": lambda n, _: {"prompt": "Write a poem.", "completion": asked(n)},
}


@pytest.mark.parametrize("kind", REPEATING)
def test_a_split_keeps_rows_with_the_same_input_on_one_side(sides, kind):
    train, held_out = sides([REPEATING[kind](n, copy) for copy in range(4) for n in range(20)], eval=0.2)
    assert len(train) == 4 * len(held_out)
    assert not topics(train) & topics(held_out)


@pytest.mark.parametrize("kind", REPEATING)
def test_rows_of_a_given_eval_set_that_training_has_are_left_out_and_counted(see, kind):
    make = REPEATING[kind]
    seen = see([make(n, n % 2 + 1) for n in range(20)], eval=[make(n, 0) for n in (3, 4, 77)])
    assert (seen["train_rows"], seen["eval_rows"], seen["skipped"]) == (20, 1, 2)
    assert seen.noted("Left out 2 of the 3 eval rows")


def test_an_eval_set_with_nothing_new_stops_the_run(see):
    rows = [{"prompt": asked(n), "completion": "A"} for n in range(3)]
    with pytest.raises(InputError, match="every eval row is also in the training rows"):
        see(rows, eval=rows[:2])
    with pytest.raises(InputError, match="all rows have the same input"):
        see(rows[:1] * 9, eval=0.2)


def test_a_document_stays_on_one_side(sides):
    train, held_out = sides([{"text": letter * 50} for letter in "vwxyz"], eval=0.2, max_length=16)
    assert len(letters := set("vwxyz") & set("".join(held_out))) == 1
    assert not letters & set("".join(train))


def test_a_single_document_is_split_within(see):
    seen = see([{"text": "".join(map(str, range(100, 140)))}], eval=2, max_length=14)
    assert (seen["train_rows"], seen["eval_rows"]) == (8, 2)


@pytest.mark.parametrize(
    ("typed", "rows"), [("0.1", 2), (".25", 5), ("1e-1", 2), ("3", 3), ("10 %", 2), ("0", 0)]
)
def test_a_share_or_a_count_in_quotes_is_a_number(see, typed, rows):
    assert see([{"text": str(n)} for n in range(20)], eval=typed)["eval_rows"] == rows
