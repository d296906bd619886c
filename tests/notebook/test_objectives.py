"""Choosing a task and a loss in the panel and in a cell."""

from types import SimpleNamespace

import pytest

from nbfinetune.notebook.magic.completion import complete_recipe
from nbfinetune.notebook.panel.form import Form


def is_shown(form, control):
    return form.boxes(control)[0].layout.display != "none"


def test_the_loss_is_offered_for_preferences_and_goes_when_the_task_changes():
    form = Form({"data": "pairs.jsonl"}, {})
    assert not is_shown(form, form.loss) and "task" not in form.keys()  # noqa: SIM118
    form.task.label = "Preferences"
    assert is_shown(form, form.loss) and list(form.loss.options) == ["DPO", "SimPO", "ORPO"]
    form.loss.label = "ORPO"
    assert (form.keys()["task"], form.keys()["train"]) == ("prefer", {"loss_type": "orpo"})
    form.task.label = "KTO"
    assert (form.keys()["task"], form.keys().get("train"), is_shown(form, form.loss)) == ("kto", None, False)


@pytest.mark.parametrize(("loss", "label"), [("simpo", "SimPO"), ("ipo", "DPO")])
def test_a_given_loss_is_shown_and_kept(loss, label):
    form = Form({"data": "pairs.jsonl", "task": "prefer", "train": {"loss_type": loss}}, {})
    form.rank.value = "4"
    assert (form.loss.label, form.keys()["train"]) == (label, {"loss_type": loss})


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("task: k", ["kto"]),
        ("train: {loss_type: ", ["sigmoid", "simpo", "orpo"]),
        ("train: {undes", ["undesirable_weight: "]),
        ("train: {nll_on_prompt: f", ["false"]),
    ],
)
def test_tab_completes_the_objectives_and_their_keys(typed, offered):
    context = SimpleNamespace(full_text=f"%%finetune\n{typed}", cursor_line=1, text_until_cursor=typed)
    assert [found.text for found in complete_recipe(context)["completions"]] == offered
