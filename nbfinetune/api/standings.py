"""Runs side by side, in plain values: the settings that differ, the final scores, and which is best."""

import itertools
import json
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.runs.events import NOT_CURVES, History, eval_cost
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import Status
from nbfinetune.secrets import is_environment_key

_NO_SCORE = NOT_CURVES | {"learning_rate", "grad_norm"}
_RANKED_BY = "eval_reward", "reward", "eval_loss", "loss"
_AVERAGED = ("loss", "reward", "tokens_per_second")
_GRPO_DETAIL = re.compile(r"_ratio$|^sampling/|^frac_|tools/|^eval_completions/")
_LAST_STEPS = 10
_RATE, _TOKENS = "train.learning_rate", "data (tokens)"
_CHANGE_THE_TOKENS = ("model", "revision", "data.", "task", "chat_template", "train.max_length", "train.seed")
_CHANGE_THE_LOSS = (
    "model",
    "data.source",
    "data.eval",
    "data.columns",
    "task",
    "chat_template",
    _TOKENS,
    "teacher",
)
_CHANGE_THE_REWARD = ("reward", "train.reward_weights", "environment_factory", "data.source", "data.eval")


def flat_settings(keys: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in keys.items():
        if isinstance(value, dict):
            yield from flat_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _portable(value)


def _portable(value: Any) -> Any:
    """Each run has its own copy of a notebook's value, and the copies' paths say nothing."""
    from nbfinetune.recipe.data import FROZEN_PREFIX

    if isinstance(value, list):
        return [dict(flat_settings(item)) if isinstance(item, dict) else _portable(item) for item in value]
    frozen = isinstance(value, str) and re.fullmatch(rf".*/{FROZEN_PREFIX}\d+(?:\.(\w+)\.pkl|\.\w+)?", value)
    return (frozen[1] or "(from the notebook)") if frozen else value


def settings_of(folder: RunFolder) -> dict[str, Any]:
    """By dotted key, with the defaults. Empty for a run that has no recipe."""
    try:
        recipe = folder.recipe()
    except InputError:
        return {}
    settings = dict(flat_settings(recipe.model_dump(mode="json"))) | {"lora": bool(recipe.lora)}
    settings["data.exclude"] = f"{len(recipe.data.exclude):,} rows" if recipe.data.exclude else None
    fork = read_json(folder.fork)
    settings["forked from"] = fork and f"{fork['parent']}, step {fork['step']:,}"
    for key in ("task", _RATE):
        if settings[key] is None:
            del settings[key]  # its default depends on the data
    if plan := read_json(folder.plan_file):
        settings |= {"task": plan["task"], _RATE: plan["learning_rate"]}
        settings[_TOKENS] = plan["data"]["fingerprint"][:8]
    return settings


def _differing(every: Sequence[dict[str, Any]]) -> list[str]:
    def differs(key: str) -> bool:
        # A full fine-tune has no rank to differ in, and a run in the queue no tokens yet.
        lacks = key.startswith("lora.") or key in ("task", _RATE, _TOKENS)
        return len({json.dumps(each.get(key)) for each in every if each and (key in each or not lacks)}) > 1

    keys = [key for key in dict.fromkeys(itertools.chain.from_iterable(every)) if differs(key)]
    explained = any(key.startswith(_CHANGE_THE_TOKENS) for key in keys)
    return [key for key in keys if key != _TOKENS or not explained]


def _scores(history: History, of_best_step: bool) -> dict[str, float | None]:
    """The latest value of each metric. The loss of one step is mostly noise, so it is a mean."""
    latest = list(itertools.islice(reversed(history.rows.values()), _LAST_STEPS))
    evaluations = [history.rows[step] for step in history.evaluated]
    if of_best_step:
        kept = [row for row in evaluations if row["step"] and eval_cost(row) < math.inf]
        evaluations = sorted(kept, key=lambda row: -eval_cost(row))
    scores = {key: value for row in reversed(latest) for key, value in row.items()}
    scores |= {key: value for row in evaluations[-1:] for key, value in row.items() if key[:5] == "eval_"}
    for key in _AVERAGED:
        if values := [row[key] for row in latest if key in row]:
            scores[key] = None if None in values else statistics.fmean(values)
    if "completions/mean_length" in scores:  # GRPO logs much that is for watching, and not for comparing
        scores = {
            k: v
            for k, v in scores.items()
            if not _GRPO_DETAIL.search(k) and not (k == "loss" and "reward" in scores)
        }
    return {k: v for k, v in scores.items() if k not in _NO_SCORE and type(v) in (int, float, type(None))}


def standings(runs: Sequence[tuple[History, Status, dict[str, Any]]]) -> dict[str, Any]:
    """`runs` has each one's history, status and settings."""
    keys = _differing([settings for _, _, settings in runs])
    rows: list[dict[str, Any]] = [
        {
            "name": history.folder.name,
            "status": status.state,
            "halved": status.halved,
            "error": status.error,
            "step": history.step,
            "max_steps": history.max_steps,
            "settings": {key: settings.get(key) for key in keys},
            "scores": _scores(history, bool(settings.get("train.load_best_model_at_end"))),
        }
        for history, status, settings in runs
    ]
    for key in filter(is_environment_key, keys):  # which runs share a value, and not what it is
        values = list(dict.fromkeys(value for row in rows if (value := row["settings"][key]) is not None))
        for settings in (row["settings"] for row in rows if row["settings"][key] is not None):
            settings[key] = f"(value {values.index(settings[key]) + 1})"
    names = dict.fromkeys(key for row in rows for key in row["scores"])
    scores = sorted(names, key=lambda key: (not key.startswith("eval_"), key not in _RANKED_BY))
    best, verdict = _best(rows, keys)
    return {"settings": keys, "scores": scores, "rows": rows, "best": best, "verdict": verdict}


def _best(rows: list[dict[str, Any]], differing: list[str]) -> tuple[int | None, str]:
    """The place of the best run, and a sentence about it. Only a run that has finished can be best."""
    finished = [row for row in rows if row["status"] == "finished"]
    key = next((key for key in _RANKED_BY for row in finished if key in row["scores"]), "loss")
    if not (scored := [row for row in finished if row["scores"].get(key) is not None]):
        return None, ""
    pick, most = (max, "highest") if key.endswith("reward") else (min, "lowest")
    best = pick(scored, key=lambda row: row["scores"][key])
    so_far = " so far" if any(row["status"] in ("queued", "running") for row in rows) else ""
    what = key.replace("_", " ") if key.startswith("eval_") else f"training {key}"
    verdict = f"Best{so_far}: {best['name']}, with the {most} {what} ({best['scores'][key]:.4g})."
    if key == "loss":
        verdict += " That favours learning by heart: `eval: 0.1` under `data:` ranks by held-out rows."
    what = "rewards" if key.endswith("reward") else "losses"
    if unlike := [name for name in differing if makes_scores_unlike(name, what == "rewards")]:
        verdict += f" The runs differ in {unlike[0]}, so their {what} may not be comparable."
    return rows.index(best), verdict


def makes_scores_unlike(setting: str, by_reward: bool) -> bool:
    from nbfinetune.recipe.tasks import OBJECTIVE_KEYS

    if setting == "data" or by_reward:
        return setting == "data" or setting.startswith(_CHANGE_THE_REWARD)
    return setting.startswith(_CHANGE_THE_LOSS) or setting.removeprefix("train.") in OBJECTIVE_KEYS


def shown(value: Any, digits: int | None = None) -> str:
    """A setting, or with `digits` a score, as a table's cell."""
    if value is None:
        return "NaN" if digits else "–"
    if isinstance(value, str):
        return f"…/{Path(value).name}" if value.startswith("/") and len(value) > 40 else value
    if digits:
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{digits}g}"
    return f"{value:g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def as_cells(table: dict[str, Any]) -> list[list[str]]:
    """The heading, and a line for each run."""
    lines = [["run", "status", "step", *table["settings"], *table["scores"]]]
    for row in table["rows"]:
        step = f"{row['step']:,}" + (f"/{row['max_steps']:,}" if row["max_steps"] else "")
        scores = [shown(row["scores"][key], 4) if key in row["scores"] else "" for key in table["scores"]]
        lines.append(
            [
                row["name"],
                "halved" if row["halved"] else row["status"],
                step,
                *map(shown, row["settings"].values()),
                *scores,
            ]
        )
    return lines


def as_text(table: dict[str, Any]) -> str:
    cells = as_cells(table)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    errors = [f"{row['name']}: {row['error'].splitlines()[0]}" for row in table["rows"] if row["error"]]
    return "\n".join(filter(None, [*lines, *errors, table["verdict"]]))
