"""Scores, their intervals, and where they go."""

import json

import numpy as np
import pytest

from nbfinetune import InputError
from nbfinetune.api.evaluation import Evaluation
from nbfinetune.api.intervals import of_means
from tests.training import cli, curve, start


def found(task, *rows):
    """Each row is (expected, the base's answer, the tuned answer)."""
    made = [
        {"prompt": f"row {number}", "expected": expected}
        | {name: {"loss": 2.0, "terms": 2, "answer": said} for name, said in (("base", old), ("tuned", new))}
        for number, (expected, old, new) in enumerate(rows)
    ]
    return {"task": task, "rows": made, "available": len(made)}


def test_the_interval_of_a_share_is_scipys_wilson():
    from scipy.stats import binomtest

    for interval, right in zip(of_means(np.zeros(48), 1.0 * (np.arange(48) < 42)), (0, 42), strict=False):
        assert interval[1:] == pytest.approx(binomtest(right, 48).proportion_ci(method="wilson"), abs=1e-6)


def test_the_interval_of_a_change_holds_the_true_change_about_95_times_in_100():
    draw, held = np.random.RandomState(0), []
    for _ in range(1000):
        ease = draw.rand(40)
        _, low, high = of_means(
            1.0 * (ease < 0.5), 1.0 * (np.where(draw.rand(40) < 0.7, ease, draw.rand(40)) < 0.7)
        )[2]
        held.append(low <= 0.2 <= high)
    assert 0.93 < np.mean(held) < 0.98


def test_a_classifiers_scores_are_scikit_learns():
    from sklearn.metrics import accuracy_score, f1_score

    true, old, new = np.random.RandomState(0).choice(list("abc"), (3, 30)).tolist()
    scores = Evaluation(found("classify", *zip(true, old, new, strict=True)), {}).scores
    assert scores.loc["accuracy", "base"] == pytest.approx(accuracy_score(true, old))
    assert scores.loc["macro_f1", "tuned"] == pytest.approx(f1_score(true, new, average="macro"))


def test_what_got_worse_is_shown_first_and_as_text():
    rows = [("a", "x", "y"), ("a", "x", "a"), ("a", "a", "a"), ("a", "a", "<script>")]
    evaluation = Evaluation(found("chat", *rows), {})
    assert list(evaluation.changed.prompt) == ["row 3", "row 1", "row 0"]
    assert "&lt;script&gt;" in evaluation._repr_html_()
    with pytest.raises(InputError, match="must return a number or a bool, and returned None"):
        Evaluation(found("chat", *rows), {"mine": lambda answer, expected: None})


@pytest.mark.slow
def test_an_evaluation_agrees_with_training_and_chat_and_reaches_mlflow_and_the_card(tmp_path, run, home):
    from mlflow import MlflowClient

    def begins_right(answer, expected):
        return answer[:1] == expected[:1]

    scores = run.evaluate(metric=begins_right, max_new_tokens=40).scores
    logged = curve(run, "eval_loss")
    assert list(scores.loc["loss", ["base", "tuned"]]) == pytest.approx([logged[0], logged[80]], abs=1e-4)
    assert list(scores.loc["begins_right", ["base", "tuned"]]) == [0, 1]
    assert scores.loc["loss", "change_high"] < 0

    store = f"sqlite:///{home}/mlflow.db"
    run_id = json.loads((run.folder / "mlflow.json").read_text())["run_id"]
    metrics = MlflowClient(store, store).get_run(run_id).data.metrics
    assert metrics["evaluation/begins_right/tuned_low"] == scores.loc["begins_right", "tuned_low"]
    assert "| begins_right | 0 | 1 |" in (run.merge() / "README.md").read_text()

    said = run.chat("Count to 3, 5.", max_new_tokens=40)
    (other := tmp_path / "other.csv").write_text(f'prompt,completion\n"{said.prompt}",{said.tuned}\n')
    printed = json.loads(cli("evaluate", "count", other, "--max-new-tokens", 40, "--json").stdout)
    assert (printed["examples"][0]["base"], printed["scores"]["exact_match"]["tuned"]) == (said.base, 1)


@pytest.mark.slow
def test_having_no_held_out_rows_is_said_while_the_run_still_trains(no_mlflow, tiny_model, chats):
    run = start(tiny_model, chats, train__max_steps=10**6)
    with pytest.raises(InputError, match="held out no rows"):
        run.evaluate()
    assert run.status == "running"
