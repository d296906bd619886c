"""The completions of a GRPO run. Each attempt has a file of them, with a line of JSON for each step:

{step, groups: [{prompt, completions: [{completion, reward, rewards, tokens, truncated}]}]}
"""

from typing import Any

from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.step_files import all_lines, line_at

Groups = list[dict[str, Any]]


def rollouts_at(folder: RunFolder, step: int) -> Groups:
    """With each group's best first. Empty if no attempt has made this step."""
    line = line_at((attempt.rollouts for attempt in folder.attempts()), step)
    return list(map(best_first, line["groups"])) if line else []


def all_rollouts(folder: RunFolder) -> dict[int, Groups]:
    return {line["step"]: line["groups"] for line in all_lines(each.rollouts for each in folder.attempts())}


def best_first(group: dict[str, Any]) -> dict[str, Any]:
    return group | {
        "completions": sorted(
            group["completions"], key=lambda one: (one["reward"] is None, -(one["reward"] or 0))
        )
    }


def caption(one: dict[str, Any]) -> str:
    """A completion's reward, with its parts."""
    parts = [
        f"{name} {'none' if value is None else format(value, '.4g')}"
        for name, value in one["rewards"].items()
    ]
    words = ["unscored" if one["reward"] is None else f"reward {one['reward']:.4g}"] if parts else []
    words += [
        *(parts if len(parts) > 1 else []),
        f"{one['tokens']:,} tokens",
        *["cut off"] * one["truncated"],
    ]
    return ", ".join(words)
