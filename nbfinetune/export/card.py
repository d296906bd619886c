"""The model card: what was trained, on what, with which versions, and how well it does."""

import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nbfinetune import __version__
from nbfinetune.model.result import Result
from nbfinetune.recipe.load import dump_yaml
from nbfinetune.recipe.tasks import TASKS, objective_of
from nbfinetune.runs.events import History
from nbfinetune.runs.files import read_json, write_text
from nbfinetune.secrets import redact

_LIBRARIES = ("torch", "transformers", "peft", "trl")


def _portable(value: Any) -> Any:
    """A card travels, so it names files and not where they were."""
    if isinstance(value, dict):
        return {key: _portable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_portable(item) for item in value]
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _table(rows: list[tuple[Any, ...]]) -> str:
    cells = [[re.sub(r"[|<>\[\]\n]", " ", str(cell)) for cell in row] for row in rows]
    cells.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _scores(result: Result) -> list[str]:
    parts, row = [], History(result.folder).rows.get(result.step, {})
    logged = {
        key: value for key, value in row.items() if re.search("loss|accuracy|f1|margin|kl|reward$", key)
    }
    if shown := [(key, f"{value:.4g}") for key, value in logged.items() if value is not None]:
        parts.append(_table([("In training", f"at step {result.step}"), *shown]))
    if found := read_json(result.folder.exports / f"scores-{result.digest}.json"):
        rows = [
            (name, f"{s['base']:.4g}", f"{s['tuned']:.4g}", f"{s['tuned_low']:.4g} to {s['tuned_high']:.4g}")
            for name, s in found["scores"].items()
        ]
        parts.append(_table([(f"On {found['rows']} held-out rows", "base", "tuned", "95% interval"), *rows]))
    return parts


def write_card(result: Result, folder: Path, drift: str | None, adapter: bool = False) -> None:
    plan, data = result.plan, result.plan.data
    front: dict[str, Any] = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if TASKS[plan.task].classifies else "text-generation",
        "tags": ["nbfinetune"],
    }
    if plan.model_commit:  # the hub refuses a base that is not one of its own
        front["base_model"] = plan.model_name
    keys = result.recipe.model_dump(mode="json", exclude_unset=True, exclude={"compute"})
    recipe = dump_yaml(_portable(keys)).strip()
    fence = "`" * max(3, *(len(ticks) + 1 for ticks in re.findall("`*", recipe)))
    facts = [
        ("Base model", _portable(plan.model_name)),
        *([("Its commit", plan.model_commit)] if plan.model_commit else []),
        ("Task", plan.task),
        ("Objective", objective_of(plan.task, result.recipe.train).title),
        ("Step", f"{result.step} of {plan.max_steps}, with a global batch of {plan.global_batch}"),
        ("Learning rate", plan.learning_rate),
        ("Data", f"{data['train_rows']:,} rows ({data['format']}), {data['tokens']:,} tokens"),
        ("Data fingerprint", data["fingerprint"]),
        ("Trained with", f"the {plan.engine} engine, in {plan.precision}, on {plan.world_size} rank(s)"),
        (
            "Exported with",
            ", ".join([f"nbfinetune {__version__}", *(f"{n} {version(n)}" for n in _LIBRARIES)]),
        ),
    ]
    parts = [
        f"---\n{dump_yaml(front).strip()}\n---",
        f"# {result.folder.name}",
        "A fine-tuned model. The licences of its base model and of its data apply to it.",
        _table(facts),
        "## Scores",
        *_scores(result),
        *([drift] if drift else []),
        "## Recipe",
        f"{fence}yaml\n{recipe}\n{fence}",
    ]
    write_text(folder / "README.md", redact("\n\n".join(parts)) + "\n")
