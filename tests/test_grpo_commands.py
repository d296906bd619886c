"""GRPO from the terminal, as a sweep, and on to a registered model."""

import json
from pathlib import Path

import pytest

import nbfinetune
from nbfinetune import InputError
from tests.train import grpo
from tests.training import cli

pytestmark = pytest.mark.slow


def test_a_sweep_in_a_file_is_ranked_by_reward_and_its_best_run_is_evaluated_and_registered(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text(
        "Letters to write\n\nQ;Letter\n"
        + "".join(f"{row['question']};{row['letter']}\n" for row in grpo.ROWS)
    )
    Path("rewards.py").write_text(
        "def letters(completion, letter):\n"
        "    return sum(c.isalpha() and c.isascii() for c in completion) / 8\n"
    )
    Path("recipe.yaml").write_text(
        f"model: {grpo.save_model(tmp_path / 'model')}\n"
        "data: {source: rows.csv, columns: {prompt: q}, eval: 3}\nreward: rewards.py:letters\n"
        "train: {max_steps: 12, max_completion_length: 8, stall_patience: 0}\ncompute: {gpus: 0}\n"
        "sweep: {train.learning_rate: [0, 0.02]}\n"
    )
    said = cli("run", "recipe.yaml", "--name", "tries")
    assert said.returncode == 0, said.stderr
    assert "Best: tries.2, with the highest eval reward" in said.stdout
    Path("rewards.py").unlink()
    best = nbfinetune.Sweep("tries").best

    (group, *_) = json.loads(cli("rollouts", "tries.2", "--step", 1, "--json").stdout)
    first = best.rollouts.query("step == 1 and group == 0")
    assert [one["reward"] for one in group["completions"]] == sorted(first["reward"], reverse=True)

    scores = best.evaluate().scores.loc["reward"]
    evaluated = best.metrics["eval_reward"].dropna().tolist()
    assert [scores["base"], scores["tuned"]] == pytest.approx([evaluated[0], evaluated[-1]]) and scores[
        "change"
    ] > 0
    other = best.evaluate([{"q": "Write zz.", "letter": "z"}])
    assert other.examples["prompt"].tolist() == ["Write zz."] and "tuned" in other._repr_html_()
    with pytest.raises(InputError, match="scored by its reward"):
        best.evaluate(metric=max)

    assert best.register("writer").version == 1
    card = (best.merge() / "README.md").read_text()
    assert "| Objective | GRPO |" in card and "eval_reward" in card and str(tmp_path) not in card
