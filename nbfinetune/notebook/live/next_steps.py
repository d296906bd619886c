"""What a view offers to do with a run's result: a cell for each button."""

import json
from typing import Any

from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import Status


def next_steps(folder: RunFolder, status: Status) -> list[dict[str, Any]]:
    """A cell is `ready` if it can be run as it is. None of them reads or sets a variable of the notebook."""
    has_result = status.state in ("finished", "stopped") and not status.pending and folder.output.is_dir()
    if not (plan := has_result and read_json(folder.plan_file)):
        return []
    from nbfinetune.recipe.tasks import TASKS  # here, as it brings the schema: see api/run.py

    name = json.dumps(folder.name if folder.is_at_home() else str(folder.path), ensure_ascii=False)
    run, held_out = f"nbfinetune.Run({name})", bool(plan["data"]["eval_rows"])
    rows = "()" if held_out else '("test.jsonl")  # give rows that it has not trained on'
    steps = [
        ("Chat", "Ask the base and the tuned model.", f"nbfinetune.Chat({name})", True),
        ("Evaluate", "Score the base and the tuned model.", f"{run}.evaluate{rows}", held_out),
        ("Merge", "Write one ordinary model.", f"{run}.merge()", True),
        ("Register", "Choose a name, and register the model in MLflow.", f"{run}.export_panel()", True),
    ]
    return [
        {"label": label, "about": about, "cell": f"import nbfinetune\n\n{code}", "ready": ready}
        for label, about, code, ready in steps
        if label != "Chat" or not TASKS[plan["task"]].classifies
    ]
