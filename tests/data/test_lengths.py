"""Long rows: plain text goes on, and nothing else is cut unless the user says so."""

import json
import random
import shutil

import pytest
from transformers import AutoTokenizer

from nbfinetune.data.prepare import prepare
from nbfinetune.data.store import files as store
from nbfinetune.errors import InputError
from tests.data.templates import BOS, EOS

FRAME = 21  # the tokens that the template puts around a prompt and an answer


def document(size, seed=0):
    return "".join(random.Random(seed).choices("bcdefg", k=size))


def pairs(*sizes):
    return [{"prompt": "q" * prompt, "completion": "b" * answer} for prompt, answer in sizes]


@pytest.fixture
def short_context(model, tmp_path):
    config = shutil.copytree(model, tmp_path / "short") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 64}))
    return {"model": str(config.parent)}


@pytest.mark.parametrize(("max_length", "size"), [(None, 5000), (16, 100), (16, 14), (16, 15), (2, 5)])
def test_every_token_of_a_long_text_is_trained_once(frozen, model, tmp_path, max_length, size):
    texts = [document(size, seed) for seed in range(3)]
    recipe = frozen([{"text": text} for text in texts], max_length=max_length)
    result = prepare(recipe, model, tmp_path / "out", max_length or 100_000)
    rows = [row for batch in store.batches(tmp_path / "out/train.arrow") for row in batch.to_pylist()]
    predicted = [label for row in rows for label in row["labels"][1:] if label != -100]
    assert AutoTokenizer.from_pretrained(model).decode(predicted) == EOS.join([*texts, ""])
    assert max(len(row["input_ids"]) for row in rows) == result.longest == (max_length or 2048)
    assert (result.trained_tokens, result.truncated, result.warnings) == (3 * (size + 1), 0, [])


def test_a_text_goes_on_after_a_bos_and_the_token_before(see):
    assert see([{"text": "0123456789"}], max_length=7).texts == [f"{BOS}012345", f"{BOS}56789{EOS}"]


def test_tokenised_text_goes_on_too(see):
    seen = see([{"input_ids": list(range(10, 40))}], max_length=8)
    assert (seen["trained_tokens"], seen["truncated"], seen["longest"]) == (29, 0, 8)


def test_without_max_length_no_chat_pair_or_classified_text_is_cut(see):
    long = document(3000)
    assert see([{"prompt": "Q", "completion": long}]).answers == [long]
    assert see([{"prompt": "Q", "chosen": long, "rejected": "no"}]).answers == [long]
    assert see([{"text": long, "label": 0}, {"text": "x", "label": 1}]).texts[0] == BOS + long


def test_a_row_beyond_the_context_is_a_bad_row_unless_max_length_allows_the_cut(see, short_context):
    rows = pairs((1, 1), (1, 99))
    with pytest.raises(InputError, match=r"row 2: it has 121 tokens.*holds 64.*`train.max_length: 64`"):
        see(rows, top=short_context)
    assert see(rows, top=short_context, on_bad_rows="skip").answers == ["b"]
    assert see(rows, top=short_context, max_length=64)["truncated"] == 1
    assert see([{"text": document(200)}], top=short_context)["trained_tokens"] == 201


def test_the_tokens_that_a_given_max_length_loses_are_reported(see):
    seen = see(pairs(*[(1, 1)] * 8, (1, 99), (99, 1)), max_length=40)
    assert (seen["rows"], seen["train_rows"], seen["truncated"], seen["skipped"]) == (10, 9, 1, 1)
    assert (seen["longest"], seen["tokens_lost"]) == (40, 2 * (100 + FRAME) - 40)
    assert sum(seen["histogram"]["counts"]) == 10
    assert seen.warned("loses 202 of 426 tokens")
    assert seen.warned("Skipped 1 row with nothing to learn")


def test_a_cut_that_leaves_over_a_tenth_of_the_rows_nothing_to_learn_stops_the_run(see):
    rows = pairs(*[(1, 1)] * 8, (99, 1))
    with pytest.raises(InputError, match=r"1 of the 9 rows keep nothing to learn.*Raise `train.max_length`"):
        see(rows, max_length=40)
    assert see(rows, max_length=40, on_bad_rows="skip")["train_rows"] == 8


def test_a_pair_that_the_cut_makes_equal_has_nothing_to_learn(see):
    rows = [{"prompt": "Q", "chosen": f"{start}yes", "rejected": f"{start}no"} for start in ("", "b" * 50)]
    with pytest.raises(InputError, match="1 of the 2 rows keep nothing to learn"):
        see(rows, max_length=40)
    assert see(rows, max_length=40, on_bad_rows="skip").answers == ["yes"]
