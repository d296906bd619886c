import pytest

from nbfinetune.errors import InputError
from nbfinetune.recipe.load import parse_keys
from tests.data.conftest import assistant, chat, user, write_lines
from tests.data.templates import BOS, EOS

ONE_TURN = "<|open|>user\nQ<|shut|>\n<|open|>assistant\nA<|shut|>\n"
HUMAN, GPT = {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("messages", chat(user("Q"), assistant("A"), id=7)),
        ("messages", chat(user([{"type": "text", "text": "Q"}]), assistant([{"type": "text", "text": "A"}]))),
        ("messages", {"messages": repr([user("Q"), assistant("A")])}),
        ("sharegpt", {"conversations": [HUMAN, GPT]}),
        ("alpaca", {"instruction": "Q", "input": "", "output": "A"}),
        ("prompt_completion", {"prompt": "Q", "completion": "A"}),
        ("prompt_completion", {"prompt": [user("Q")], "completion": [assistant("A")]}),
        ("question_answer", {"Question": "Q", " ANSWER": "A"}),
    ],
)
def test_a_format_is_recognised_without_being_told(see, name, row):
    seen = see([row])
    assert (seen["format"], seen["task"], seen.texts, seen.answers) == (name, "chat", [ONE_TURN], ["A"])


def test_alpaca_keeps_its_input_system_and_history(see):
    seen = see(
        [{"instruction": "Do", "input": "this", "output": "Z", "system": "S", "history": [["Q", "A"]]}]
    )
    assert seen.texts[0].startswith(f"<|open|>system\nS<|shut|>\n{ONE_TURN}<|open|>user\nDo\n\nthis<|shut|>")
    assert seen.answers == ["A", "Z"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"question": "Q", "response_chosen": "A", "response_rejected": "B"},
        {"conversations": [HUMAN], "chosen": GPT, "rejected": {"from": "gpt", "value": "B"}},
        {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
        {
            "input": chat(user("Q")),
            "preferred_output": [assistant("A")],
            "non_preferred_output": [assistant("B")],
        },
    ],
)
def test_preferences_are_previewed_in_their_usual_spellings(see, row):
    seen = see([row])
    assert (seen["task"], seen["train_rows"], seen.texts, seen.answers) == ("prefer", 1, [ONE_TURN], ["A"])
    assert seen["examples"][0]["rejected"]["trained"] == ["B<|shut|>"]


def test_two_possible_readings_are_put_to_the_user(see):
    rows = [{"instruction": "Q", "output": "A", "text": "Q A"}]
    with pytest.raises(
        InputError, match=r"prompt: instruction, completion: output.* or `columns: \{text: text"
    ):
        see(rows)
    assert see(rows, top={"task": "chat"}).texts == [ONE_TURN]
    assert see(rows, columns={"text": "text"}).texts == [f"{BOS}Q A{EOS}"]


def test_a_context_column_is_not_left_out_without_asking(see):
    with pytest.raises(InputError, match="'context' may or may not belong"):
        see([{"question": "Q", "context": "C", "answer": "A"}])


@pytest.mark.parametrize(
    ("extra", "prompt"),
    [
        ({"options": ["red", 2]}, "Q\nred\n2"),
        ({"Choices": "red or 2"}, "Q\nred or 2"),
        ({"passages": ["P1", "P2"]}, "P1\nP2 Q"),
    ],
)
def test_the_format_string_that_an_error_suggests_works(see, extra, prompt):
    rows = [{"question": "Q", "answer": "A", **extra}]
    with pytest.raises(InputError, match="may or may not belong") as error:
        see(rows)
    suggested = parse_keys(str(error.value).split("`")[1])
    assert see(rows, **suggested).texts == [ONE_TURN.replace("Q", prompt)]


def test_a_list_of_objects_in_a_format_string_is_refused(see):
    with pytest.raises(InputError, match="item in c must be text, not an object"):
        see([{"c": [{"text": "red"}], "a": "A"}], columns={"prompt": "Which? {c}", "completion": "a"})


def test_unknown_columns_are_listed_and_a_misspelt_one_gets_a_suggestion(see):
    with pytest.raises(InputError, match=r"its columns \(query, sql\) are not a known format"):
        see([{"query": "Q", "sql": "A"}])
    with pytest.raises(InputError, match=r"no column 'qeury'.*Did you mean query"):
        see([{"query": "Q", "sql": "A"}], columns={"prompt": "qeury", "completion": "sql"})


def test_a_format_string_fills_in_columns_and_evaluates_nothing(see):
    rows = [{"a.b": "{c}", "c": 1, "d": "A"}]
    seen = see(rows, columns={"system": "Be brief.", "prompt": "{a.b} {{{c}}}", "completion": "d"})
    assert "system\nBe brief.<|shut|>\n<|open|>user\n{c} {1}<|shut|>" in seen.texts[0]
    with pytest.raises(InputError, match=r"no column 'c.__class__'"):
        see(rows, columns={"text": "{c.__class__}"})


def test_a_function_can_return_messages_or_text_or_drop_a_row(see):
    rows, suffix = [{"n": 1}, {"n": 2}], "!"
    seen = see(rows, formatting_func=lambda row: [user("Q"), assistant("A")] if row["n"] == 1 else None)
    assert (seen.texts, seen["skipped"]) == ([ONE_TURN], 1)
    assert see(rows, formatting_func=lambda row: f"{row['n']}{suffix}").texts[1] == f"{BOS}2!{EOS}"
    with pytest.raises(InputError, match="row 2: formatting_func raised ZeroDivisionError"):
        see(rows, formatting_func=lambda row: str(1 / (2 - row["n"])))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            chat(user([{"type": "image_url", "image_url": {"url": "x"}}]), assistant("A")),
            "reads only text",
        ),
        (chat(user([{"type": "input_audio"}]), assistant("A")), r"media \(input_audio"),
        (chat(user("Q"), assistant("A"), images=["x.png"]), r"reads only text.*ignore: \[images\]"),
        (chat(user("Q")), "no assistant turn"),
        (chat({"role": "narrator", "content": "Q"}, assistant("A")), "the role 'narrator'"),
        (chat(user("Q"), assistant(None)), "content is missing"),
        (chat(user("Q"), assistant("A", weight=0.5)), "must be 0 or 1"),
        (chat(user("Q"), assistant("cut \ud83d")), "half of a character"),
        (chat(user("Q"), assistant("", tool_calls=[{"name": "f", "arguments": "{"}])), "not valid JSON"),
        ({"prompt": "Q", "completion": {"a": 1}}, "must be text, not an object"),
        ({"prompt": "Q", "completion": " "}, "the answer is empty"),
        ({"prompt": "Q", "completion": EOS}, "the answer is empty"),
        (chat(user("Q"), assistant(""), user("Q"), assistant("A")), "the answer is empty"),
        ({"prompt": "", "completion": "A"}, "the prompt is empty"),
        ({"instruction": " ", "input": "", "output": "A"}, "the prompt is empty"),
        (chat(assistant("A")), "has no prompt"),
        ({"prompt": "<|open|>user Q", "completion": "A"}, "start or end of a turn"),
        ({"prompt": "Q", "completion": "A<|shut|>B"}, "start or end of a turn"),
        ({"prompt": "Q"}, "not a known format"),
        ({"text": "Q"}, "does not fit the task chat"),
        ({"input_ids": [5, 9999]}, "token id 9999 is outside"),
        ({"input_ids": [5, 6], "labels": [5]}, "2 input_ids but 1 labels"),
        (42, "must be an object"),
    ],
)
def test_a_bad_row_stops_the_run_with_file_line_and_cause_or_is_skipped_and_counted(
    see, tmp_path, row, cause
):
    good = chat(user("Q"), assistant("A"))
    path = write_lines(tmp_path / "rows.jsonl", [good, good, row, good])
    with pytest.raises(InputError, match=f"rows.jsonl, line 3: .*{cause}"):
        see(path)
    seen = see(path, on_bad_rows="skip")
    assert (seen["rows"], seen["skipped"], seen.answers) == (4, 1, ["A"] * 3)
    assert seen.warned("rows.jsonl, line 3")


def test_integer_labels_may_start_anywhere_and_are_ordered_by_value(see):
    seen = see([{"text": str(n), "label": label} for n, label in enumerate([10, 9, -2, 9.0, " 9"])])
    assert (seen["task"], seen["label_names"], seen["label_counts"]) == (
        "classify",
        ["-2", "9", "10"],
        [1, 3, 1],
    )
    assert [example["label"] for example in seen["examples"]] == ["10", "9", "-2", "9", "9"]
    assert seen.noted("labels are uneven")


def test_a_dataset_keeps_the_names_and_order_of_its_classes(see):
    from datasets import ClassLabel, Dataset

    rows = Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]})
    assert see(rows.cast_column("label", ClassLabel(names=["no", "maybe"])))["label_names"] == ["no", "maybe"]


def test_one_label_alone_is_refused(see):
    with pytest.raises(InputError, match="needs two"):
        see([{"text": "a", "label": "x"}, {"text": "b", "label": "x"}])


def test_duplicates_are_counted_and_earn_no_warning(see):
    seen = see([{"prompt": "a", "completion": "b"}] * 2)
    assert seen.noted("Duplicates of an earlier row: 1 row")
    assert (seen.answers, seen["warnings"]) == (["b", "b"], [])
