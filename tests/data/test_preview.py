import json
import subprocess
import sys

import pytest

import nbfinetune
from tests.data.conftest import write_lines


def command(*words):
    code = "from nbfinetune.cli import main; main()"
    return subprocess.run(
        [sys.executable, "-c", code, "data", *map(str, words)], capture_output=True, text=True
    )


@pytest.mark.smoke
def test_a_preview_marks_the_trained_text_and_shows_the_users_text_as_text(model):
    rows = [{"prompt": "<img src=x>\x1b[2J", "completion": "<b>yes</b>"}] * 3
    result = nbfinetune.preview(rows, model=model, limit=1)
    assert (result.rows, len(result.examples)) == (3, 1)
    html, text = result._repr_html_(), repr(result)
    assert "&lt;b&gt;yes&lt;/b&gt;&lt;|shut|&gt;</mark>" in html
    assert "<img" not in html
    assert "⟦<b>yes</b><|shut|>⟧" in text
    assert "\x1b" not in text
    assert "Duplicates" in html
    assert "max_length" in html


def test_the_command_prints_json_for_every_row(model, tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", [{"q": "Q", "a": str(number)} for number in range(5)])
    done = command(path, "--model", model, "data.columns.prompt=q", "columns.completion=a", "--json")
    shown = json.loads(done.stdout)
    assert [shown[key] for key in ("format", "rows", "skipped", "warnings")] == [
        "prompt_completion",
        5,
        0,
        [],
    ]
    assert [example["trained"] for example in shown["examples"]] == [[f"{n}<|shut|>"] for n in range(5)]


def test_the_command_reports_bad_input_with_status_2_and_no_traceback(model, tmp_path):
    done = command(write_lines(tmp_path / "rows.jsonl", [{"q": "Q"}]), "--model", model)
    assert done.returncode == 2
    assert "rows.jsonl, line 1" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("train", "said"),
    [({"loss_type": "orpo"}, True), ({"loss_type": "orpo", "nll_on_prompt": False}, False), ({}, False)],
)
def test_it_says_when_orpo_also_trains_on_the_prompt(see, train, said):
    seen = see([{"prompt": "Q", "chosen": "A", "rejected": "B"}], top={"train": train})
    assert seen.noted("ORPO also trains on the prompt") == said
