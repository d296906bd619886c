"""95% intervals for a score before and after a run, and for its change. Both are over the same rows."""

import math
from collections.abc import Callable, Sequence

import numpy as np

_Z = 1.959964
_RESAMPLES = 1000
Interval = tuple[float, float, float]
"""The value, and its lower and upper bound."""


def wilson(hits: np.ndarray) -> Interval:
    count, share = len(hits), float(hits.mean())
    spread = _Z * math.sqrt(share * (1 - share) * count + _Z**2 / 4)
    low, high = ((share * count + _Z**2 / 2 + sign * spread) / (count + _Z**2) for sign in (-1, 1))
    return share, min(max(low, 0), share), max(min(high, 1), share)


def _shares(base: np.ndarray, tuned: np.ndarray) -> list[Interval]:
    """Wilson's and Newcombe's. A bootstrap would be certain of 0 right in 20."""
    (old, old_low, old_high), (new, new_low, new_high) = before, after = wilson(base), wilson(tuned)
    link = float(np.corrcoef(base, tuned)[0, 1]) if base.std() and tuned.std() else 0.0
    if link > 0:  # his continuity correction, without which equal answers would give a width of 0
        link = max(link - 1 / (2 * len(base) * float(base.std() * tuned.std())), 0)

    def reach(one: float, other: float) -> float:
        return math.sqrt(max(one**2 + other**2 - 2 * link * one * other, 0))

    down, up = reach(new - new_low, old_high - old), reach(new_high - new, old - old_low)
    return [before, after, (new - old, new - old - down, new - old + up)]


def bootstrap(base: np.ndarray, tuned: np.ndarray, score: Callable[[np.ndarray], float]) -> list[Interval]:
    """For base, tuned and change. `score` takes some of the rows of either."""
    draw = np.random.RandomState(0)
    samples = [np.arange(len(base)), *(draw.randint(len(base), size=len(base)) for _ in range(_RESAMPLES))]
    before, after = (np.array([score(rows[sample]) for sample in samples]) for rows in (base, tuned))
    bounds = [
        (values[0], *np.percentile(values[1:], [2.5, 97.5])) for values in (before, after, after - before)
    ]
    return [(float(value), float(low), float(high)) for value, low, high in bounds]


def of_means(base: np.ndarray, tuned: np.ndarray) -> list[Interval]:
    if np.isin([base, tuned], [0, 1]).all():
        return _shares(base, tuned)
    return bootstrap(base, tuned, lambda rows: float(rows.mean()))


def of_estimates(base: Sequence[float], tuned: Sequence[float]) -> list[Interval]:
    """Each is a value and its standard error. Taking them as independent makes the change's interval wide."""
    change = tuned[0] - base[0], math.hypot(base[1], tuned[1])
    return [(value, value - _Z * error, value + _Z * error) for value, error in (base, tuned, change)]
