import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from nbfinetune.examples import sql

QUICKSTART = Path(__file__).parents[2] / "notebooks" / "quickstart.ipynb"
COUNT = "SELECT COUNT(*) FROM staff WHERE age > 40"


def test_held_out_questions_share_no_wording_with_training_questions():
    for part in (*sql._ASKS, *sql._GROUPS):
        assert not set(part.training) & set(part.held_out)
    seen = {row["question"] for row in sql.training_questions(150)}
    assert len(seen) == 150
    assert len({row["question"] for row in sql.held_out_questions(50)} - seen) == 50


def test_no_held_out_query_passes_for_another():
    queries = sorted({row["sql"] for row in sql.held_out_questions(25)})
    passes = [(a, b) for a in queries for b in queries if sql.is_correct(a, b)]
    assert passes == [(query, query) for query in queries]


@pytest.mark.parametrize(
    "answer",
    [
        "select count(name) AS n from staff where 40 < age;",
        f"You can use a `SELECT` statement:\n\n```sql\n{COUNT}\n```\n\nThis counts them.",
        f"Here it is: {COUNT}\n\nIt counts them.",
    ],
)
def test_an_answer_is_judged_by_its_rows_and_not_by_its_form(answer):
    assert sql.is_correct(answer, COUNT)


@pytest.mark.parametrize(
    "answer",
    [
        "There are 12.",
        COUNT.replace(">", ">="),
        COUNT.replace("staff", "employees"),
        "DROP TABLE staff",
        "SELECT COUNT(*) FROM (WITH n(i) AS (VALUES (1) UNION ALL SELECT i FROM n) SELECT i FROM n)",
    ],
)
def test_a_wrong_broken_or_endless_query_is_wrong(answer):
    assert not sql.is_correct(answer, COUNT)


def test_the_quickstart_is_stored_without_outputs():
    assert not any(cell.get("outputs") for cell in nbformat.read(QUICKSTART, 4).cells)


@pytest.mark.slow
def test_the_quickstart_raises_the_held_out_score_and_registers_the_model(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the same small model on every machine
    notebook = nbformat.read(QUICKSTART, 4)
    # The size is a run's. tests/test_installing.py runs the last cell too.
    assert "Panel()" in notebook.cells.pop().source
    notebook.cells.append(nbformat.v4.new_code_cell("import sys\nassert 'torch' not in sys.modules"))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    saved = nbformat.writes(notebook)
    base, tuned = (int(re.search(rf"{which}: (\d+) of 50 right", saved)[1]) for which in ("base", "tuned"))
    print(f"base {base}, tuned {tuned}, {len(saved.encode()):,} bytes")
    assert tuned >= max(40, base + 25)
    assert "models:/sql-assistant/1" in saved
    bundles = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    [still] = [bundle for bundle in bundles if "image/png" in bundle]
    assert "sql: finished" in still["text/plain"]
    assert notebook.metadata.widgets  # so the size includes the widgets' state
    assert len(saved.encode()) < 200_000
