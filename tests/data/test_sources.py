import csv
import gzip
import importlib
import io
import json
import sys

import pandas as pd
import pytest

from nbfinetune.data.read.sources import Reader
from nbfinetune.data.rows import MAX_ROW_CHARACTERS, Notes
from nbfinetune.errors import InputError
from nbfinetune.recipe.load import load_recipe, parse_overrides
from tests.data.conftest import write_lines
from tests.data.templates import BOS, EOS

ANSWERS = ["007", "1.10", "NA", "None", 'a, b; "c"', "two\nlines", "café – 5 €", " x ", "=1+1"]
ROWS = [{"prompt": f"Q{number}", "completion": answer} for number, answer in enumerate(ANSWERS)]


def table(separator=",", header=("prompt", "completion"), above=(), between=()):
    text = io.StringIO()
    body = [cells for row in ROWS for cells in (list(row.values()), *between)]
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([*above, header, *body])
    return text.getvalue()


def numbered(*numbers):
    return [{"prompt": f"Say {number}", "completion": str(number)} for number in numbers]


FILES = {
    "plain.csv": table().encode(),
    "bom.csv": table().encode("utf-8-sig"),
    "total.csv": (table() + "Total,\n").encode(),
    "crlf.csv": table().replace("\n", "\r\n").encode(),
    "semicolons.csv": table(";").encode(),
    "hint.csv": ("sep=;\n" + table(";")).encode(),
    "title.csv": table(above=[["Text"], ["Exported", "today"], []]).encode(),
    "gaps.csv": table(between=[[], ["", ""]]).encode(),
    "capitals.csv": table(header=("Prompt", "COMPLETION ")).encode(),
    "tabs.tsv": table("\t").encode(),
    "packed.csv.gz": gzip.compress(table().encode()),
    "array.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "array.jsonl": json.dumps(ROWS).encode(),
    "lines.json": "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "by-column.json": pd.DataFrame(ROWS).to_json().encode(),
    "table.parquet": pd.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_the_same_table_gives_the_same_examples_however_it_was_saved(see, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert see(tmp_path / name).answers == ANSWERS


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("rows.csv", table(), "cp1252"),
        ("rows.csv", table(), "utf-16"),
        ("rows.csv", table(), "utf-16-be"),
        ("rows.csv", "\ufeff" + table(), "utf-16-le"),
        ("rows.json", json.dumps(ROWS), "utf-16"),
        ("rows.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS), "gb18030"),
    ],
    ids=lambda value: value[:12],
)
def test_what_is_not_utf8_needs_its_encoding_named(see, tmp_path, name, text, encoding):
    (path := tmp_path / name).write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match=r"is not UTF-8.*`data.encoding`"):
        see(path)
    seen = see(path, encoding=encoding, eval=numbered(1))
    assert (seen.answers, seen["eval_rows"]) == (ANSWERS, 1)


def test_notebook_values_and_saved_datasets_give_the_same_examples(see, tmp_path):
    from datasets import Dataset, DatasetDict

    dataset = Dataset.from_list(ROWS)
    splits = DatasetDict(train=dataset, test=Dataset.from_list(numbered(3)))
    splits.save_to_disk(tmp_path / "saved")
    pd.DataFrame(ROWS).to_feather(tmp_path / "table.arrow")
    streamed = dataset.to_iterable_dataset()
    for source in (
        ROWS,
        pd.DataFrame(ROWS),
        dataset,
        splits,
        streamed,
        tmp_path / "saved",
        tmp_path / "table.arrow",
    ):
        assert see(source).answers == ANSWERS
    assert see(dataset.select([2, 0])).answers == ["NA", "007"]
    assert see(splits, eval="test")["eval_rows"] == 1


def test_a_workbook_is_read_as_it_is_shown(see, tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Rows")
    for cells in (["My table"], [], ["Prompt", "Completion"], ["a", 7], ["b", 1.1], ["c", "NA"], ["d", 3]):
        sheet.append(cells)
    sheet["B4"].number_format, sheet["B5"].number_format = "000", "0.00"
    book.save(path := tmp_path / "book.xlsx")
    assert see(path).answers == ["007", "1.10", "NA", "3"]
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match="Choose one with `split:`"):
        see(path)
    assert see(path, split="Rows")["rows"] == 4


@pytest.mark.parametrize(
    ("name", "content", "answer"),
    [
        ("number.jsonl", '{"prompt": "Q", "completion": 1.10}', "1.10"),
        ("stray.csv", 'prompt,completion\nQ,"say "hi" now"\n', 'say "hi" now'),
        ("unquoted.tsv", 'prompt\tcompletion\nQ\t"Hi" she said\n', '"Hi" she said'),
    ],
)
def test_a_cell_keeps_what_was_typed(see, tmp_path, name, content, answer):
    (tmp_path / name).write_text(content)
    assert see(tmp_path / name).answers == [answer]


BROKEN = {
    "extra.csv": (b"prompt,completion\na,b\nc,d,e\n", "line 3: it has 3 cells"),
    "kinds.csv": (b"kind,body\ncode,a\ntext,b\ntext,c\n", r"its columns \(kind, body\)"),
    "open.csv": (b'prompt,completion\na,"b\nc,d\n', "line 2: a quoted cell does not end"),
    "twice.csv": (b"prompt,completion,prompt\na,b,c\n", "two columns are named 'prompt'"),
    "russian.csv": ("text\nЗдравствуйте\n".encode("cp1251"), "line 2: .*Save the file as UTF-8"),
    "mixed.csv": ("text\ncafé\n".encode() + "café\n".encode("cp1252"), "line 3: .*Save the file as UTF-8"),
    "comma.jsonl": (b'{"text": "a"}\n\n{"text" "b"}\n', "line 3: not valid JSON"),
    "cut.json": (b'[\n{"text": "a"},\n{"text": "b"}', "line 3: .*ends too early"),
    "deep.jsonl": (b'{"text": "a", "x": ' + b"[" * 70 + b"]" * 70 + b"}", "line 1: .*64 levels"),
    "deeper.json": (b"[" * 100_000, "64 levels"),
    "long.jsonl": (b'{"text": "' + b"a" * MAX_ROW_CHARACTERS + b'"}', "line 1: .*over the limit"),
    "cut.jsonl.gz": (gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "damaged or incomplete"),
    "empty.jsonl": (b"", "has no rows"),
    "header.csv": (b"prompt,completion\n", "has no rows"),
    "fake.parquet": (b"PAR1 and no more", "not a whole Parquet"),
    "fake.xlsx": (b"text", "not an xlsx workbook"),
    "slides.pptx": (b"", "must end in one of"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_file_that_cannot_be_read_gets_a_message_that_names_the_cause(see, tmp_path, name):
    (tmp_path / name).write_bytes(BROKEN[name][0])
    with pytest.raises(InputError, match=f"{name}.*{BROKEN[name][1]}"):
        see(tmp_path / name)


def test_a_json_array_longer_than_the_read_buffer_keeps_its_rows_and_line_numbers(see, tmp_path):
    rows = [{"text": "a", "meta": "é\n" * 900}] * 400 + [{"text": None}]
    (path := tmp_path / "long.json").write_text(json.dumps(rows, indent=1))
    seen = see(path, on_bad_rows="skip")
    assert seen["train_rows"] == 400
    assert seen.warned(f"line {2 + 4 * 400}.")


def test_a_row_of_a_text_file_is_a_line_a_paragraph_or_the_file(see, tmp_path):
    (path := tmp_path / "poem.txt").write_text("a\nb\n\nc\n")
    for unit, texts in {"line": "abc", "paragraph": ["a\nb", "c"], "document": ["a\nb\n\nc"]}.items():
        assert see(path, sample_by=unit).texts == [f"{BOS}{text}{EOS}" for text in texts]
    by_line = see(path, sample_by="line")
    assert (by_line["rows"], by_line["skipped"], by_line["warnings"]) == (4, 1, [])


def test_each_file_in_a_folder_of_markdown_is_one_document(see, tmp_path):
    names = ["_index.md", "dev_notes.md", "state.md", "test_plan.txt", "training_manual.md"]
    (folder := tmp_path / "docs").mkdir()
    for name in names:
        (folder / name).write_text(f"# {name}\n\nOne.\nTwo.\n")
    assert see(folder).texts == [f"{BOS}# {name}\n\nOne.\nTwo.{EOS}" for name in names]


def folder_of(tmp_path, names):
    for name in names:
        write_lines(tmp_path / "set" / f"{name}.jsonl", [{"prompt": name, "completion": name}])
    return tmp_path / "set"


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        (["blood_test_results", "x_rays"], []),
        (["contest", "on_training_dogs"], []),
        (["blood_test_results", "x_rays"], ["test"]),
        (["sql_train"], ["sql_test", "sql_dev"]),
        (["chats"], ["chats_test"]),
        (["data/train-00000-of-00001-0123456789abcdef"], ["data/test-00000-of-00001-fedcba9876543210"]),
        (["train/a", "train/blood_test_results"], ["test/a"]),
        (["TrainSet"], ["TestSet", "val_data"]),
        (["train_sft"], ["test_gen", "test_sft"]),
    ],
)
def test_a_file_is_a_split_only_if_its_name_says_so(see, tmp_path, trained, held_out):
    assert see(folder_of(tmp_path, trained + held_out)).answers == trained


@pytest.mark.parametrize(
    ("names", "unclear"),
    [(["driving_test", "theory"], "driving_test"), (["blood_test_results", "train"], "blood_test_results")],
)
def test_a_file_that_may_or_may_not_be_for_training_is_put_to_the_user(see, tmp_path, names, unclear):
    folder = folder_of(tmp_path, names)
    with pytest.raises(InputError, match=f"not clear whether to train on {unclear}.jsonl"):
        see(folder)
    assert see(folder / "**" / "*").answers == names
    assert see(folder, split="train").answers == names[1:]


def test_a_folder_keeps_its_test_files_out_of_training(see, tmp_path):
    folder = tmp_path / "set [1]"
    for name, number in (("train-0", 1), ("train-1", 2), ("test", 3)):
        write_lines(folder / f"{name}.jsonl", numbered(number))
    (folder / "README.md").write_text("About")
    assert see(folder).answers == ["1", "2"]
    assert see(folder).noted("test.jsonl")
    assert see(folder, split="test+train[:1]").answers == ["3", "1"]
    assert see(folder, eval={"split": "test"})["eval_rows"] == 1
    assert see(tmp_path / "set*" / "*.jsonl").answers == ["3", "1", "2"]
    with pytest.raises(InputError, match="no split 'validation'"):
        see(folder, eval="validation")


def test_slices_and_limits_choose_rows(see, tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", numbered(*range(10)))
    assert see(path, split="train[:20%]").answers == see(path, limit=2).answers == ["0", "1"]
    assert see(path, split="train[-1:]").answers == ["9"]
    with pytest.raises(InputError, match="one file and has no split 'test'"):
        see(path, eval="test")


def test_a_hub_repository_is_read_by_config_and_slice(see, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    write_lines(tmp_path / "repo" / "low.jsonl", numbered(1, 2))
    write_lines(tmp_path / "repo" / "high.jsonl", numbered(8, 9))
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in ("low", "high"))
    (tmp_path / "repo" / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert see(tmp_path / "repo", config="high", split="train[50%:]").answers == ["9"]
    with pytest.raises(InputError, match="middle"):
        see(tmp_path / "repo", config="middle")


def test_sources_of_different_kinds_are_mixed_in_order(see, tmp_path):
    (path := tmp_path / "rows.csv").write_text("q,a\nQ,2\nQ,unread\n")
    second = {"source": path, "columns": {"prompt": "q", "completion": "a"}, "limit": 1}
    first = write_lines(tmp_path / "rows.jsonl", numbered(1))
    assert see([first, second, pd.DataFrame(numbered(3)), numbered(4)]).answers == ["1", "2", "3", "4"]
    with pytest.raises(InputError, match="different tasks"):
        see([first, [{"text": "a", "label": "b"}]])


def test_rows_with_a_source_column_are_still_rows(see):
    assert see([{"source": "a book", "prompt": "Q", "completion": "A"}]).answers == ["A"]


@pytest.mark.parametrize("source", ["missing.jsonl", "folder/missing.csv", "missing-*.jsonl"])
def test_a_missing_file_is_refused_at_launch(frozen, source):
    with pytest.raises(InputError, match="no file"):
        frozen(source)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval": 1.5}, "data.eval: must be a fraction"),
        ({"eval": "1.5"}, "data.eval: must be a fraction"),
        ({"encoding": "ansii"}, "data.encoding: must be the name of an encoding"),
        ({"encoding": "base64"}, "data.encoding: must be the name of an encoding"),
        ({"label_names": ["a", "a"]}, "at least two classes, each once"),
        ({"eval": {"sorce": "a.csv"}}, "Did you mean source"),
        ({"columns": {"promt": "a"}}, "Did you mean prompt"),
        ({"formatting_func": "{a} {b}"}, "A format string goes under `columns`"),
        ({"source": ["a.csv", {"source": "b.csv", "limit": 0}]}, "in an item of the list, limit: must be"),
    ],
)
def test_a_wrong_key_of_the_data_section_is_named(frozen, keys, message):
    with pytest.raises(InputError, match=message):
        frozen(**{"source": ROWS} | keys)


def test_the_keys_that_list_names_can_be_typed_on_a_command_line():
    words = [
        "data.ignore=a,b",
        "data.column_names=[text, 2024]",
        "data.label_names=-1,0,1",
        "data.encoding=1252",
    ]
    data = load_recipe({"model": "a/b", "data": "rows.csv"}, parse_overrides(words)).data
    assert (data.ignore, data.column_names) == (["a", "b"], ["text", "2024"])
    assert (data.label_names, data.encoding) == (["-1", "0", "1"], "1252")


def test_a_function_from_a_module_beside_the_notebook_is_frozen_with_its_code(frozen, tmp_path, monkeypatch):
    (tmp_path / "my_rows.py").write_text("def write(row):\n    return 'frozen'\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        recipe = frozen(ROWS, formatting_func=importlib.import_module("my_rows").write)
    del sys.modules["my_rows"]
    assert next(Reader(recipe.data, Notes()).rows()).value == {"text": "frozen"}
