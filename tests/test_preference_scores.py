"""How `evaluate` scores runs of DPO, SimPO, ORPO and KTO, from what the two models did."""

import pytest

from nbfinetune.api.evaluation import Evaluation
from nbfinetune.errors import InputError


def evaluation(task, objective, rows, **metrics):
    return Evaluation({"task": task, "objective": objective, "rows": rows, "available": len(rows)}, metrics)


def pair(base, tuned):
    """Each model's lead of the chosen answer: in all, and per token."""
    done = [
        {"loss": 2.0, "terms": 2, "answer": "A", "lead": lead, "lead_per_token": per_token}
        for lead, per_token in (base, tuned)
    ]
    return {"prompt": "Q", "expected": "A", "base": done[0], "tuned": done[1]}


def rated(desirable, base_loss, tuned_loss):
    row = {"prompt": "Q", "base": {"loss": base_loss, "terms": 1}, "tuned": {"loss": tuned_loss, "terms": 1}}
    if not desirable:
        return row | {"label": "undesirable", "undesirable": "B"}
    row["base"]["answer"], row["tuned"]["answer"] = "B", "A"
    return row | {"label": "desirable", "expected": "A"}


@pytest.mark.parametrize(("objective", "right"), [("dpo", [0.5, 1]), ("simpo", [0, 0.5]), ("orpo", [0, 0.5])])
def test_reward_accuracy_uses_the_objectives_own_reward(objective, right):
    rows = [pair((-5, -1), (-4, 1)), pair((-5, -1), (-4, -1))]
    scores = evaluation("prefer", objective, rows).scores[["base", "tuned"]]
    assert list(scores.loc["reward_accuracy"]) == right
    assert list(scores.loc["accuracy"]) == [0, 0]


def test_kto_scores_each_kind_of_answer_apart_and_a_metric_sees_only_the_desirable():
    rows = [rated(True, 2, 1), rated(True, 2, 3), rated(False, 4, 5), rated(False, 4, 7)]
    result = evaluation("kto", "kto", rows, same=lambda answer, expected: answer == expected)
    tuned = {"loss": 2, "undesirable_loss": 6, "reward_accuracy": 0.75, "same": 1}
    assert result.scores["tuned"].to_dict() == tuned
    assert list(result.changed["label"]) == ["desirable"] * 2
    assert "2 answers changed" in result._repr_html_()


def test_undesirable_rows_alone_are_scored_but_take_no_metric():
    rows = [rated(False, 4, 5), rated(False, 4, 3)]
    assert list(evaluation("kto", "kto", rows).scores.index) == ["undesirable_loss", "reward_accuracy"]
    with pytest.raises(InputError, match="all undesirable"):
        evaluation("kto", "kto", rows, same=lambda answer, expected: True)
