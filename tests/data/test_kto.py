"""Rows with a prompt, a completion and a true or false label."""

import re

import pytest

from nbfinetune.api.preview import Preview
from nbfinetune.data.prepare import prepare
from nbfinetune.data.store import files
from nbfinetune.errors import InputError
from tests.data.conftest import assistant, chat, user

KTO = {"task": "kto"}


def rated(prompt, completion, label, **more):
    return {"prompt": prompt, "completion": completion, "label": label, **more}


def labels(seen):
    return [example["label"] == "desirable" for example in seen["examples"]]


def sharegpt(*texts):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    "row",
    [
        lambda text, label: rated("Q", text, label, rating=0),
        lambda text, label: rated([user("P"), assistant("old"), user("Q")], [assistant(text)], label),
        lambda text, label: chat(user("P"), assistant("old"), user("Q"), assistant(text), label=label),
        lambda text, label: {"conversations": sharegpt("P", "old", "Q", text), "kto_tag": label},
        lambda text, label: {"instruction": "Q", "output": text, "history": [["P", "old"]], "kto_tag": label},
    ],
)
def test_only_the_completion_is_trained_and_it_keeps_its_label(see, row):
    seen = see([row("good", True), row("bad", False)], top=KTO)
    assert (seen["task"], seen.answers, labels(seen)) == ("kto", ["good", "bad"], [True, False])


def test_stored_rows_have_their_tokens_and_a_label_of_one_or_zero(frozen, model, tmp_path):
    rows = [rated(f"Q{n // 2}", f"A{n}", n % 2 == 0) for n in range(8)]
    prepared = prepare(frozen(rows, top=KTO, eval=2), model, tmp_path / "data", 512)
    assert (prepared.train_rows, prepared.label_counts, prepared.label_names) == (6, [3, 3], [])
    for name, wanted in (("train", [1, 0] * 3), ("eval", [1, 0])):
        (batch,) = files.batches(tmp_path / "data" / f"{name}.arrow")
        assert batch.schema.names == ["input_ids", "labels", "label", "length"]
        assert (batch["label"].to_pylist(), str(batch["label"].type)) == (wanted, "int64")


def test_kto_is_never_guessed_but_is_offered(see):
    rows = [rated("Q", "good", True), rated("Q", "bad", False)]
    with pytest.raises(InputError, match=r"row 2: .*set `task: kto`"):
        see(rows)
    seen = see(rows, on_bad_rows="skip")
    assert (seen["task"], seen.answers) == ("chat", ["good"])


def test_a_label_with_another_name_is_named_in_columns(see, tmp_path):
    (path := tmp_path / "rows.csv").write_text("prompt,completion,liked\nQ,good,yes\nQ,bad,no\n")
    with pytest.raises(InputError, match=r"needs a `label` column.*`columns: \{label: NAME\}`"):
        see(path, top=KTO)
    assert labels(see(path, top=KTO, columns={"label": "liked"})) == [True, False]
    assert (
        see(path, columns={"prompt": "prompt", "completion": "completion", "label": "liked"})["task"] == "kto"
    )
    with pytest.raises(InputError, match="both 'label' and 'kto_tag'"):
        see([rated("Q", "A", True, kto_tag=False)], top=KTO)


@pytest.mark.parametrize(("yes", "no"), [("TRUE", "FALSE"), ("Yes ", "no"), ("1", "0"), ("1.0", "0E+00")])
def test_labels_are_read_as_people_save_them(see, tmp_path, yes, no):
    (path := tmp_path / "rows.csv").write_text(f"prompt,completion,label\nQ,bad,{no}\nQ,good,{yes}\n")
    assert labels(see(path, top=KTO)) == [False, True]


@pytest.mark.parametrize(
    ("label", "cause"),
    [(None, "missing"), ("", "empty"), ([True], "a list")]
    + [(label, "KTO needs true") for label in (-1, "- 1", 0.5, 4, "maybe")],
)
def test_an_unclear_label_is_a_bad_row(see, label, cause):
    with pytest.raises(InputError, match=f"row 3: .*{cause}"):
        see([rated("Q", "A", True), rated("Q", "B", False), rated("Q", "C", label)], top=KTO)


@pytest.mark.parametrize(("label", "fix"), [(True, "task: chat"), (False, "Add rows labelled true")])
def test_one_kind_of_label_stops_the_run(see, label, fix):
    with pytest.raises(InputError, match=f"KTO needs both.*{fix}"):
        see([rated("Q", "A", label), rated("Q", "B", label)], top=KTO)


def test_uneven_labels_name_the_weight_that_evens_them_until_it_is_set(see):
    rows = [rated(f"Q{n}", "A", n > 1) for n in range(10)]
    assert see(rows, top=KTO).noted("`train.undesirable_weight: 4`")
    assert not see(rows, top=KTO | {"train": {"undesirable_weight": 4}}).noted("uneven")


def test_an_answer_with_both_labels_is_noted(see):
    assert see([rated("Q", "A", True), rated("Q", "A", False)], top=KTO).noted("both true and false: 1.")


def test_a_prompt_is_on_one_side_of_the_split_however_many_answers_it_has(see):
    rows = [rated(f"Q{n // 16}", f"A{n}", n % 2) for n in range(48)]
    seen = see(rows, top=KTO, eval=20)
    assert (seen["eval_rows"], len({text.partition("A")[0] for text in seen.texts})) == (16, 2)
    given = see(rows, top=KTO, eval={"source": [rated("Q0", "new", True), rated("other", "new", False)]})
    assert given["eval_rows"] == 1


def test_a_truncated_row_keeps_its_label(see):
    rows = [rated("Q", "long " * 50, False), rated("Q", "A", True)]
    seen = see(rows, top=KTO | {"train": {"max_length": 64}})
    assert (seen["truncated"], labels(seen)) == (1, [False, True])


def test_other_formats_do_not_fit(see):
    with pytest.raises(InputError, match="Use `task: prefer`"):
        see([{"prompt": "Q", "chosen": "A", "rejected": "B"}], top=KTO)
    with pytest.raises(InputError, match="Use `task: classify`"):
        see([{"text": "T", "label": True}], top=KTO)


def test_the_preview_shows_each_rows_label_and_does_not_say_that_a_bad_answer_is_learnt(see):
    shown = Preview(**see([rated("Q", "good", True), rated("Q", "bad", False)], top=KTO))
    assert "Labels: undesirable (1), desirable (1)." in repr(shown)
    assert re.search(r"label undesirable.*\n(?s:.*)⟦bad", repr(shown))
    preferred, avoided, *answers = re.findall(r'<mark style="(.*?)"', shown._repr_html_())
    assert preferred != avoided and answers == [preferred, avoided]
