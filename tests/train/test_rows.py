"""Each row's loss and source, the rows that look wrong, and leaving them out."""

import json

import numpy as np
import pandas
import pytest

from nbfinetune import InputError, RunError
from nbfinetune.inference import rows as scoring
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.rows import rows_at, sources_of
from tests.data.conftest import write_lines
from tests.training import cli, curve, notes, recipe

pytestmark = pytest.mark.slow
COLOURS = "red", "blue"
WRONG = {7, 22, 31}


def colours(path, kind="chat", count=40, wrong=WRONG):
    """The answer follows from the prompt's last letter, but for the lines in `wrong`."""
    rows = []
    for line in range(1, count + 1):
        prompt, side = f"{line:02} {'xo'[line % 2]}", (line + (line in wrong)) % 2
        good, bad = COLOURS[side], COLOURS[1 - side]
        rows.append(
            {
                "chat": {"prompt": prompt, "completion": good},
                "classify": {"text": prompt, "label": good},
                "prefer": {"prompt": prompt, "chosen": good, "rejected": bad},
                "kto": {"prompt": prompt, "completion": (good, bad)[line % 4 > 1], "label": line % 4 < 2},
            }[kind]
        )
    return write_lines(path, rows)


def by_step(rows):
    return {step: np.average(own.loss, weights=own.weight) for step, own in rows.groupby("step")}


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("chat", {}),
        ("chat", {"engine": "trl"}),
        ("chat", {"train__packing": True, "train__max_length": 80}),
        ("chat", {"compute__processes": 2}),
        (
            "chat",
            {"compute__processes": 2, "compute__strategy": "fsdp", "train__per_device_train_batch_size": 1},
        ),
        ("classify", {"compute__processes": 2}),
        ("prefer", {}),
        ("prefer", {"engine": "trl"}),
        ("prefer", {"engine": "trl", "lora": False}),
        ("prefer", {"train__loss_type": "orpo", "compute__processes": 2}),
        ("prefer", {"train__loss_type": "simpo"}),
        ("kto", {"task": "kto"}),
    ],
    ids=str,
)
def test_the_rows_losses_add_up_to_the_steps(ranks, tiny_model, tmp_path, kind, keys):
    data = colours(tmp_path / "rows.jsonl", kind, count=9)
    run = ranks.start(tiny_model, data, **keys)
    rows, lines = run.rows, data.read_text().splitlines()
    assert by_step(rows) == pytest.approx(curve(run), rel=1e-5)
    assert rows.groupby("step").loss.nunique().max() > 1 and set(rows.file) == {str(data)}
    for row in rows.itertuples():
        given = json.loads(lines[row.line - 1])
        assert row.text.startswith(given.get("prompt") or given["text"])
        assert row.answer == (given.get("completion") or given.get("chosen") or given["label"])


def test_a_rows_loss_is_its_own_and_a_resume_keeps_each_step_once(ranks, tiny_model, chats):
    asked = recipe(tiny_model, chats, train__learning_rate=0, train__logging_steps=2, train__max_steps=5)
    run = ranks.resume(ranks.train(asked, stop_after=3))
    rows = run.rows
    assert rows.step.tolist() == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    pieces = scoring.inspect(run.folder, int(rows.row[3]), None)
    assert np.mean([base for _, base, _ in pieces if base]) == pytest.approx(rows.loss[3], rel=1e-5)
    assert (
        "".join(text for text, base, _ in pieces if base).replace("<|end|>", "\n").strip() == rows.answer[3]
    )
    shown = rows_at(RunFolder(run.folder), 2)
    assert [one["loss"] for one in shown["rows"]] == sorted(rows.loss[:4], reverse=True)


@pytest.mark.parametrize("kind", ["chat", "classify", "prefer", "kto"])
def test_the_wrong_rows_come_first_with_the_models_answer(ranks, tiny_model, tmp_path, kind):
    keys = {"train__max_steps": 40, "train__per_device_train_batch_size": 16, "train__learning_rate": 3e-3}
    keys |= {"kto": {"task": "kto"}, "classify": {"train__max_steps": 16}}.get(kind, {})
    run = ranks.start(tiny_model, colours(tmp_path / "rows.jsonl", kind, 60), data__eval=6, **keys)
    found = pandas.DataFrame(scoring.suspects(run.folder, None, None, 200, 8))
    lines = sources_of(RunFolder(run.folder))["line"].to_pandas()
    assert len(found) == 60 and found.held_out.sum() == 6
    assert set(lines[found.row[:4]]) >= WRONG
    if kind == "classify":
        assert all(
            own == COLOURS[line % 2]
            for own, line in zip(found.model_answer[:3], lines[found.row], strict=False)
        )


def test_suspects_are_inspected_and_left_out_of_a_fork_from_python_and_the_terminal(
    ranks, tiny_model, tmp_path, no_mlflow
):
    data = colours(tmp_path / "rows.jsonl", count=60)
    keys = {
        "train__max_steps": 60,
        "train__per_device_train_batch_size": 16,
        "lora__modules_to_save": ["lm_head"],
    }
    run = ranks.start(tiny_model, data, data__eval=6, train__learning_rate=3e-3, **keys)
    found = run.suspects(max_new_tokens=8)
    worst = found.head(3)
    assert list(found.columns[:7]) == ["step", "loss", "file", "line", "text", "answer", "model_answer"]
    assert set(worst.line) == WRONG and worst.model_answer.tolist() == [
        COLOURS[line % 2] for line in worst.line
    ]
    seen = run.inspect(found.iloc[0])
    assert seen.line == found.line[0] and seen.tokens.tuned.mean() == pytest.approx(found.loss[0], rel=1e-4)
    assert "&lt;|start|&gt;" in seen._repr_html_()
    for wrong in ("rows.jsonl:61", 60, None):
        with pytest.raises(InputError, match="row"):
            run.inspect(wrong)

    data.write_text("\n\n" + data.read_text())  # the rows have moved
    fork = ranks.fork(run, exclude=worst, max_steps=70)
    assert not {line + 2 for line in WRONG} & set(fork.rows.line) and "Left out 3 rows" in notes(fork)
    held = found[found.held_out & ~found.line.isin(WRONG)].line + 2
    assert set(range(3, 63)) - set(fork.rows.line) == {*held, *(worst.line + 2)}

    said = cli("suspects", run.name, "--top", 1).stdout
    assert said.startswith(found.id[0]) and f"model_answer: {found.model_answer[0]!r}" in said
    assert len(json.loads(cli("rows", run.name, "--step", 2, "--json").stdout)) == 16
    assert f"line {found.line[0]}. Base: loss" in cli("inspect", run.name, found.id[0]).stdout
    done = cli("fork", run.name, "max_steps=62", f"exclude={','.join(worst.id)}", "--name", "clean")
    assert done.returncode == 0 and "Left out 3 rows" in done.stdout and "step 62/62" in done.stdout, (
        done.stderr
    )


def test_the_watchdog_ends_a_run_whose_loss_stays_high(ranks, tiny_model, chats):
    with pytest.raises(RunError, match="At step 2 the loss had been above 1 for 2"):
        ranks.start(tiny_model, chats, train__loss_watchdog_threshold=1, train__loss_watchdog_patience=2)
