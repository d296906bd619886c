"""The completions of a GRPO run. Each attempt has a file of them, with a line of JSON for each step:

{step, groups: [{prompt, completions: [{completion, reward, rewards, tokens, truncated}]}]}
"""

import json
import mmap
from typing import Any

from nbfinetune.runs.events import parse_lines
from nbfinetune.runs.folder import Attempt, RunFolder

Groups = list[dict[str, Any]]


def append_rollouts(attempt: Attempt, step: int, groups: Groups) -> None:
    with attempt.rollouts.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"step": step, "groups": groups}) + "\n")


def _written(folder: RunFolder) -> list[Attempt]:
    return [each for each in folder.attempts() if each.rollouts.is_file() and each.rollouts.stat().st_size]


def rollouts_at(folder: RunFolder, step: int) -> Groups:
    """Of the latest attempt that made this step, with each group's best first. Empty if none has."""
    for attempt in reversed(_written(folder)):
        with (
            attempt.rollouts.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole,
        ):
            # Inside a text the quotes would be escaped.
            if (start := whole.rfind(b'{"step": %d, "groups"' % step)) >= 0:
                for line in parse_lines(whole[start : whole.find(b"\n", start) + 1]):
                    return list(map(best_first, line["groups"]))
    return []


def all_rollouts(folder: RunFolder) -> dict[int, Groups]:
    """By step. An attempt replaces what earlier ones made from its first step on."""
    found: dict[int, Groups] = {}
    for attempt in _written(folder):
        whole = attempt.rollouts.read_bytes()
        own = {line["step"]: line["groups"] for line in parse_lines(whole[: whole.rfind(b"\n") + 1])}
        first = min(own, default=None)
        found = {step: groups for step, groups in found.items() if first is None or step < first} | own
    return found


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
