"""What a view offers to do with a run's result: a cell for each button."""

import json
from typing import Any

from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import Status


def _name_of(folder: RunFolder) -> str:
    return json.dumps(folder.name if folder.is_at_home() else str(folder.path), ensure_ascii=False)


def handle_of(folder: RunFolder) -> str:
    """The run, as a cell names it."""
    return f"nbfinetune.Run({_name_of(folder)})"


def next_steps(folder: RunFolder, status: Status) -> list[dict[str, Any]]:
    """A cell is `ready` if it can be run as it is. None of them reads or sets a variable of the notebook."""
    has_result = status.state in ("finished", "stopped") and not status.pending and folder.output.is_dir()
    if not (plan := has_result and read_json(folder.plan_file)):
        return []
    from nbfinetune.recipe.tasks import TASKS  # here, as it brings the schema: see api/run.py

    name, run, held_out = _name_of(folder), handle_of(folder), bool(plan["data"]["eval_rows"])
    longer = 2 * plan.get("max_steps", 50)
    fork = f"{run}.fork(max_steps={longer})  # or step=..., learning_rate=..., data=..., exclude=..."
    left_out = {"Chat": TASKS[plan["task"]].classifies, "Find wrong rows": not folder.sources.is_file()}
    rows = "()" if held_out else '("test.jsonl")  # give rows that it has not trained on'
    steps = [
        ("Chat", "Ask the base and the tuned model.", f"nbfinetune.Chat({name})", True),
        ("Evaluate", "Score the base and the tuned model.", f"{run}.evaluate{rows}", held_out),
        (
            "Find wrong rows",
            "List the rows that the model will not learn.",
            f"{run}.suspects().head(20)",
            True,
        ),
        ("Fork", "Train on from a checkpoint, with other settings or data.", fork, False),
        ("Merge", "Write one ordinary model.", f"{run}.merge()", True),
        ("Register", "Choose a name, and register the model in MLflow.", f"{run}.export_panel()", True),
    ]
    return [
        {"label": label, "about": about, "cell": f"import nbfinetune\n\n{code}", "ready": ready}
        for label, about, code, ready in steps
        if not left_out.get(label)
    ]
