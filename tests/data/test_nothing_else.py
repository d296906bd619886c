"""What the data marks as not to be learnt, or what is no example at all, is never trained."""

import pandas as pd
import pytest

from nbfinetune.errors import InputError
from tests.data.conftest import assistant, chat, user
from tests.data.templates import BOS, EOS

PAIR = {"prompt": "Q", "completion": "A"}
CHAT = chat(user("Q"), assistant("A"))
CALL = {"name": "f", "arguments": {"x": 1}}


def part(text, **keys):
    return {"type": "text", "text": text, **keys}


@pytest.fixture
def table(tmp_path):
    def write(text, name="rows.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "switch",
    [
        {"loss_scale": 0},
        {"masked": True},
        {"step_loss_mask": 0},
        {"Train": "false"},
        {"weight": 1, "loss": False},
    ],
)
def test_other_tools_ways_to_mask_a_turn_or_a_part_are_honoured(see, switch):
    assert see([chat(user("a"), assistant("no", **switch), user("b"), assistant("yes"))]).answers == ["yes"]
    seen = see([chat(user("a"), assistant([part("no. ", **switch), part("yes")]))])
    assert (seen.trained, "no. yes" in seen.texts[0]) == ([["yes<|shut|>"]], True)


@pytest.mark.parametrize("template", ["simple", "dated", "brackets"])
def test_untrained_parts_may_stand_anywhere_in_an_answer(see, template):
    parts = [part(" 1", train=False), part("2"), part("3", train=False), part("4"), part("5 ", train=False)]
    seen = see([chat(user("a"), assistant(parts, reasoning="0"))], template)
    assert [c for c in "".join(seen.trained[0]) if c.isdigit()] == ["0", "2", "4"]
    assert seen.trained[0][-1] in ("<|shut|>", EOS)


def test_an_untrained_text_stays_so_when_it_joins_the_call_after_it(see):
    row = chat(user("a"), assistant("Hm.", weight=0), assistant(None, tool_calls=[CALL]))
    seen = see([row], "object_arguments")
    assert (seen.answers, "Hm.f(" in seen.texts[0]) == (['f({"x": 1})'], True)


def test_a_masked_turn_of_a_preference_stays_masked(see):
    chosen = [user("a"), assistant("no", weight=0), user("b"), assistant("yes")]
    assert see([{"chosen": chosen, "rejected": [user("a"), assistant("c")]}]).answers == ["yes"]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (chat(user("Q"), assistant("A", train_detail=[{"begin_offset": 0}])), "train_detail"),
        (chat(user("Q"), assistant("A", learn=False)), "learn"),
        (chat(user("Q"), assistant("A", loss_scale=2)), "loss_scale"),
        (chat(user("Q", train=True), assistant("A")), "train"),
        (chat(user("Q"), assistant([part("A", grade=0)])), "grade"),
        (CHAT | {"label": False}, "label"),
        (CHAT | {"label": "billing"}, "label"),
        (CHAT | {"kto_tag": False}, "kto_tag"),
        (CHAT | {"weight": 0}, "weight"),
        (CHAT | {"score": -1}, "score"),
        (CHAT | {"rating": 1}, "rating"),
        (CHAT | {"documents": [{"text": "D"}]}, "documents"),
        (CHAT | {"chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs"),
        (PAIR | {"isCorrect": "FALSE"}, "isCorrect"),
        (PAIR | {"rejected": True}, "rejected"),
        (PAIR | {"rationale": "R"}, "rationale"),
        (PAIR | {"negative_answer": "B"}, "negative_answer"),
        (PAIR | {"image_path": "1"}, "image_path"),
        (PAIR | {"Audio File": "1"}, "Audio File"),
        (PAIR | {"attachment": "scans/1.JPG"}, "attachment"),
    ],
)
def test_a_key_or_column_that_may_change_the_meaning_stops_the_run_until_it_is_ignored(see, row, name):
    with pytest.raises(InputError, match=rf"`data.ignore: \[{name}\]`"):
        see([row])
    assert see([row], ignore=[name]).answers == ["A"]


def test_keys_and_columns_that_change_nothing_do_not_stop_the_run(see):
    turns = (
        user("Q", weight=0, masked=True),
        assistant("A", refusal=None, annotations=[], eot=True, masked=False),
    )
    seen = see([chat(*turns, id=1, source="web", score=4.5, image=None, weight=1, label=True, prompt="Q")])
    assert (seen.answers, seen["warnings"]) == (["A"], [])
    assert seen.noted("Columns not used: id, source, score")


@pytest.mark.parametrize("columns", [{}, {"prompt": "prompt", "completion": "completion"}])
@pytest.mark.parametrize(("good", "bad"), [(True, False), ("TRUE", "FALSE"), (1, 0)])
def test_an_answer_labelled_bad_is_never_trained(see, columns, good, bad):
    rows = [PAIR | {"label": good}, {"prompt": "Q", "completion": "wrong", "label": bad}]
    with pytest.raises(InputError, match=r"row 2: .*marks good and bad answers"):
        see(rows, columns=columns)
    seen = see(rows, columns=columns, on_bad_rows="skip")
    assert (seen.answers, seen["skipped"]) == (["A"], 1)


def test_naming_the_columns_does_not_hide_an_image(see):
    with pytest.raises(InputError, match=r"has an image.*ignore: \[image_path\]"):
        see([{"q": "Q", "a": "A", "image_path": "1.png"}], columns={"prompt": "q", "completion": "a"})


@pytest.mark.parametrize(
    "row",
    [
        CHAT | {"rejected_response": "B"},
        CHAT | {"rejected_messages": [user("Q"), assistant("B")]},
        {"query": "Q", "response": "A", "rejected_response": "B"},
    ],
)
def test_a_rejected_answer_beside_an_example_makes_it_a_preference(see, row):
    seen = see([row])
    (pair,) = seen["examples"]
    assert (seen["task"], seen.answers) == ("prefer", ["A"])
    assert pair["rejected"]["text"] == pair["text"].replace("A", "B")
    assert see([row], top={"task": "chat"}).answers == ["A"]


def test_a_pair_with_equal_answers_is_a_bad_row(see):
    with pytest.raises(InputError, match="chosen and the rejected answer are the same"):
        see([{"prompt": "Q", "chosen": "A", "rejected": "A"}])


def test_the_tools_inside_a_preferences_input_are_kept(see):
    asked = chat(user("Q"), tools=[{"name": "look_up"}])
    row = {"input": asked, "preferred_output": [assistant("A")], "non_preferred_output": [assistant("B")]}
    assert "look_up" in see([row], "object_arguments").texts[0]


def test_a_loss_mask_beside_tokens_is_honoured(see):
    assert see([{"input_ids": [5, 6, 7, 8], "loss_mask": [0, 0, 0, 1]}])["trained_tokens"] == 1


def test_turns_that_a_table_holds_as_text_are_turns(see):
    assert see([{"prompt": "Write a chat.", "completion": repr([user("Q")])}]).answers == [repr([user("Q")])]
    assert (
        see([{"prompt": repr([user("Q")]), "completion": repr([assistant("A")])}]).texts == see([PAIR]).texts
    )


@pytest.mark.parametrize("typed", ["<|shut|>", EOS, " <|shut|>\n", f"<|shut|>{EOS}", "<|endoftext|>"])
def test_an_answer_ends_with_one_stop_token_whatever_was_typed(see, typed):
    seen = see([{"prompt": "Q", "completion": f"A{typed}"}])
    assert (seen.trained, seen["warnings"]) == ([["A<|shut|>"]], [])


@pytest.mark.parametrize("typed", [EOS, f"{EOS}\n", EOS * 2, "<|endoftext|>"])
def test_a_plain_text_ends_with_one_stop_token_whatever_was_typed(see, typed):
    assert see([{"text": f"A{typed}"}]).texts == [f"{BOS}A{EOS}"]
    assert see([{"prompt": "Q", "completion": f"A{typed}"}], top={"task": "text"}).trained == [[f"A{EOS}"]]


def test_a_format_string_with_only_empty_cells_is_an_empty_prompt(see):
    with pytest.raises(InputError, match="the prompt is empty"):
        see([{"q": "", "a": "A"}], columns={"prompt": "Question: {q}", "completion": "a"})


def test_a_text_with_a_category_is_put_to_the_user(see):
    rows = [{"text": "a", "category": "x"}, {"text": "b", "category": "y"}]
    with pytest.raises(InputError, match=r"\{text: text, label: category\}`.*`columns: \{text: text\}`"):
        see(rows)
    assert see(rows, columns={"text": "text", "label": "category"})["label_names"] == ["x", "y"]
    assert see(rows, columns={"text": "text"})["task"] == "text"
    assert see([{"text": "a", "id": 1, "url": "u", "timestamp": 2}])["task"] == "text"


def test_a_second_text_beside_a_label_is_put_to_the_user(see):
    with pytest.raises(InputError, match=r'`columns: \{text: "\{question\} \{sentence\}", label: label\}`'):
        see([{"question": "q", "sentence": "s", "label": 0}])


@pytest.mark.parametrize(
    "rows",
    [
        "a,12\nb,30\nc,8\nTotal,50",
        "a,12\nb,30\nSubtotal,42\nc,8\nGRAND TOTAL:,50.00",
        "a,12\nb,30\nc,8\n\nSumme,",
    ],
)
def test_a_tables_totals_are_left_out_and_counted(see, table, rows):
    seen = see(table(f"question,answer\n{rows}\n"))
    assert (seen.answers, seen["skipped"] > 0) == (["12", "30", "8"], True)
    assert seen.noted("totals")


def test_a_total_is_found_in_a_frame_and_one_that_does_not_add_up_is_put_to_the_user(see, table):
    assert see(pd.DataFrame({"question": ["a", "b", "Total"], "answer": [1, 2, 3]})).answers == ["1", "2"]
    with pytest.raises(InputError, match="line 4: it looks like the table's total"):
        see(table("question,answer\na,x\nb,y\nTotal,2\n"))
    assert see(table("question,answer\na,1\nTotal,7\nSum,Summe\n")).answers == ["1", "7", "Summe"]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("cold soup\t0\nfresh bread\t1\nweak tea\t0\n", {"text": "cold soup", "label": 0}),
        ("cold soup\tbad\nfresh bread\tgood\nweak tea\tbad\n", {"text": "cold soup", "label": "bad"}),
    ],
)
def test_a_table_with_no_header_is_noticed_and_keeps_its_first_row(see, table, text, columns):
    path = table(text, "rows.tsv")
    for told in ({}, columns):
        with pytest.raises(InputError, match=r"header seems to be missing.*column_names"):
            see(path, columns=told)
    seen = see(path, column_names=["text", "label"])
    assert seen.texts == [BOS + text for text in ("cold soup", "fresh bread", "weak tea")]


def test_column_names_do_not_turn_a_header_into_a_row(see, table):
    assert see(table("Q;A\n"), column_names="prompt,completion").answers == ["A"]
    assert see(table("question,answer\nQ,A\n"), column_names="prompt,completion").answers == ["A"]
    assert see(table("0,1\n1,1\n2,0\n"), columns={"prompt": 0, "completion": 1}).answers == ["1", "0"]


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        *[(label, "is not a class") for label in ("0.25", "0,25", "1e-3", "25%")],
        *[(label, "is a list") for label in ("[1, 2]", "[0]", "['a' 'b']", "1;2", "[]")],
        *[(label, "has no label.*label_names.*on_bad_rows: skip") for label in ("-1", "-1.0", "-100", "NaN")],
    ],
)
def test_a_cell_that_is_no_class_is_a_bad_row(see, table, label, cause):
    path = table(f'text,label\na,0\nb,1.0\nc,"{label}"\n')
    with pytest.raises(InputError, match=f"line 4: .*{cause}"):
        see(path)
    assert see(path, on_bad_rows="skip")["label_names"] == ["0", "1"]


def test_listed_labels_are_classes_whatever_they_look_like(see):
    rows = [{"text": str(label), "label": label} for label in (-1, 0.5, 1)]
    with pytest.raises(InputError, match="row 1: the label is -1"):
        see(rows)
    seen = see(rows, label_names=[1, 0.5, -1])
    assert (seen["label_names"], [e["label"] for e in seen["examples"]]) == (
        ["1", "0.5", "-1"],
        ["-1", "0.5", "1"],
    )
    with pytest.raises(InputError, match=r"row 2: the label '0.5' is not one of"):
        see(rows, label_names=[-1, 1])
    with pytest.raises(InputError, match="label_names is for a classifier"):
        see([PAIR], label_names=[-1, 1])


def test_labels_that_differ_only_in_spelling_are_put_to_the_user(see):
    rows = [{"text": label, "label": label} for label in ("good", "Good", "bad")]
    with pytest.raises(InputError, match="differ only in spelling: 'good', 'Good'"):
        see(rows)
    assert see(rows, label_names=["bad", "good"])["label_counts"] == [1, 2]
    assert see(rows, label_names=["bad", "good", "Good"])["label_counts"] == [1, 1, 1]


def test_an_accent_gives_one_label_however_it_is_stored(see):
    rows = [{"text": "a", "label": label} for label in ("caf\u00e9", "cafe\u0301", "tea")]
    assert see(rows)["label_counts"] == [2, 1]


def test_a_label_for_every_row_stops_the_run(see):
    with pytest.raises(InputError, match="60 labels for 60 rows"):
        see([{"text": "a", "label": number} for number in range(60)])
