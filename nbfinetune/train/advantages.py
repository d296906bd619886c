"""From a step's rewards to its advantages and its metrics. An unscored completion has NaN for its reward."""

import re
import warnings
from collections.abc import Iterable

import numpy as np

from nbfinetune.inference.rollouts import Group


def rewards_of(groups: list[Group]) -> np.ndarray:
    return np.array([[one.reward for one in group] for group in groups], dtype=float)


def are_alike(rewards: np.ndarray) -> np.ndarray:
    """For each group, whether it teaches nothing."""
    return ~(np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1))


def advantages(rewards: np.ndarray, scale: str) -> np.ndarray:
    """As (groups, completions). An unscored completion is left out of the baseline, and gets 0."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a group with too few scores
        centred = rewards - np.nanmean(rewards, axis=1, keepdims=True)
        spread = np.nanstd(rewards, axis=1 if scale == "group" else None, ddof=1, keepdims=True)
    scaled = centred if scale == "none" else centred / (spread + 1e-4)
    return np.where(are_alike(rewards)[:, None], 0, np.nan_to_num(scaled))


def _mean(values: Iterable[float | None]) -> float | None:
    numbers = np.array(list(values), dtype=float)
    return None if np.isnan(numbers).all() else float(np.nanmean(numbers))


def metrics_of(groups: list[Group], has_tools: bool) -> dict[str, float]:
    """By TRL's names."""
    every = [one for group in groups for one in group]
    found = {"reward": _mean(one.reward for one in every)}
    for name in every[0].rewards if len(every[0].rewards) > 1 else ():
        found[f"rewards/{name}/mean"] = _mean(one.rewards[name] for one in every)
    if every[0].teacher_log_probs is not None:
        found["teacher_kl"] = _mean(np.concatenate([one.teacher_kl for one in every]))
    found["completions/mean_length"] = _mean(sum(one.sampled) for one in every)
    found["completions/clipped_ratio"] = _mean(one.truncated for one in every)
    if every[0].rewards:
        found["completions/unscored_ratio"] = _mean(one.reward is None for one in every)
        found["frac_reward_zero_std"] = _mean(are_alike(rewards_of(groups))) if len(groups[0]) > 1 else None
    if has_tools:
        found["tools/call_frequency"] = _mean(one.tool_calls for one in every)
        calls = sum(one.tool_calls for one in every)
        found["tools/failure_frequency"] = sum(one.tool_failures for one in every) / (calls or 1)
    logged = [pair for one in every for pair in one.logged]
    for name in dict(logged):
        found[f"logged/{re.sub(r'[^A-Za-z0-9_]', '_', name)}"] = _mean(
            value for key, value in logged if key == name
        )
    return {name: value for name, value in found.items() if value is not None}
