import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbfinetune.data.prepare import prepare
from nbfinetune.data.store import files as store
from nbfinetune.errors import InputError
from tests.data.conftest import assistant, chat, user, write_lines

ROWS = [{"input_ids": [5, 6, number], "labels": [-100, 6, number]} for number in range(10, 40)]


def stored(path):
    return [row for batch in store.batches(path) for row in batch.to_pylist()]


def last_ids(path):
    return [row["input_ids"][-1] for row in stored(path)]


@pytest.fixture
def prepared(frozen, model, tmp_path):
    return lambda source, name, **keys: prepare(frozen(source, **keys), model, tmp_path / name, 99)


def test_tokenised_rows_are_taken_as_they_are_and_datasets_reads_them(prepared, tmp_path):
    from datasets import Dataset

    result = prepared([*ROWS, {"input_ids": [5, 6], "labels": [5, -100]}], "out")
    assert (result.task, result.train_rows, result.tokens, result.skipped) == ("text", 30, 90, 1)
    assert Dataset.from_file(str(tmp_path / "out/train.arrow")).to_list() == [
        row | {"length": 3} for row in ROWS
    ]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "sources.arrow",
        "tokenizer",
        "train.arrow",
    ]


def test_padding_is_removed_from_tokenised_rows(prepared, tmp_path):
    prepared([{"input_ids": [1, 5, 6], "attention_mask": [0, 1, 1]}], "out")
    assert stored(tmp_path / "out/train.arrow") == [{"input_ids": [5, 6], "labels": [5, 6], "length": 2}]


def test_a_pad_token_beyond_the_models_embedding_gives_way_to_eos(frozen, model, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(padded := shutil.copytree(model, tmp_path / "padded"))
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(padded)
    assert prepare(frozen(ROWS), padded, tmp_path / "out", 99).pad_token_id == tokenizer.eos_token_id
    assert AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer").pad_token_id == tokenizer.eos_token_id


def test_the_eval_split_follows_the_seed_and_keeps_the_order(prepared, tmp_path):
    prepared(ROWS, "share", eval=0.2)
    prepared(ROWS, "count", eval=6)
    prepared(ROWS, "other", eval=6, top={"train": {"seed": 1}})
    held_out = last_ids(tmp_path / "share/eval.arrow")
    assert len(held_out) == 6
    assert held_out == last_ids(tmp_path / "count/eval.arrow") != last_ids(tmp_path / "other/eval.arrow")
    assert last_ids(tmp_path / "share/train.arrow") == [n for n in range(10, 40) if n not in held_out]
    with pytest.raises(InputError, match="leaves none to train on"):
        prepared(ROWS, "all", eval=30)


def test_the_turns_of_one_conversation_stay_on_one_side_of_the_split(prepared):
    rows = [chat(user(name), assistant("b"), user("c"), assistant("d")) for name in "wxyz"]
    result = prepared(rows, "out", eval=1, split_turns=True)
    assert (result.train_rows, result.eval_rows) == (6, 2)


def test_a_second_run_starts_from_the_cache_and_an_edited_file_never_does(prepared, tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", [{"text": "one"}])
    first, second, before = prepared(path, "first"), prepared(path, "second"), path.stat()
    assert (first.cached, second.cached, second.fingerprint) == (False, True, first.fingerprint)
    write_lines(path, [{"text": "two"}])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    edited = prepared(path, "edited")
    assert not edited.cached
    assert edited.fingerprint != first.fingerprint


def test_notebook_values_are_cached_until_the_template_or_a_functions_result_changes(prepared, tmp_path):
    (answer := tmp_path / "answer").write_text("a")
    keys = {"formatting_func": lambda row: [user("q"), assistant(answer.read_text())]}
    assert [prepared([{}], name, **keys).cached for name in "ab"] == [False, True]
    assert not prepared([{}], "c", template="dated", **keys).cached
    answer.write_text("b")
    assert not prepared([{}], "d", **keys).cached


def test_runs_that_start_together_tokenise_once(frozen, model, tmp_path):
    recipe = frozen(ROWS)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda name: prepare(recipe, model, tmp_path / name, 99), "abc"))
    assert sorted(result.cached for result in results) == [False, True, True]
    assert stored(tmp_path / "a/train.arrow") == stored(tmp_path / "c/train.arrow")


def test_cached_jsonl_needs_none_of_the_heavy_libraries(frozen, model, tmp_path):
    recipe = frozen(write_lines(tmp_path / "rows.jsonl", ROWS))
    prepare(recipe, model, tmp_path / "first", 99)
    code = (
        "import json, sys; from pathlib import Path; from nbfinetune import Recipe;"
        "from nbfinetune.data.prepare import prepare;"
        "prepare(Recipe(**json.loads(sys.argv[1])), Path(sys.argv[2]), Path(sys.argv[3]), 99);"
        "print(json.dumps(list(sys.modules)))"
    )
    arguments = [recipe.model_dump_json(exclude_unset=True), model, tmp_path / "second"]
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code, *arguments]))
    assert not {"torch", "transformers", "datasets", "pandas"} & set(loaded)
