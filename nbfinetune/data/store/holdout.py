"""Keeps the rows for evaluation apart from all that training sees."""

from array import array

import numpy as np
import xxhash

from nbfinetune.data.formats.examples import IGNORED, Tokens
from nbfinetune.errors import InputError

_MANY_ANSWERS = 10


class RowHashes:
    """What makes two rows the same. For each row: a hash of the prompt of each answer, then of all of it."""

    def __init__(self, strict: bool = False) -> None:
        """`strict`: a prompt identifies its rows however many there are. KTO rates many answers to one."""
        self._strict = strict
        self._hashes = array("Q")
        self._sizes = array("q")

    def add(self, examples: list[Tokens]) -> None:
        before, whole = len(self._hashes), xxhash.xxh3_64(seed=1)
        for example in examples:
            ids, seen = array("i", example.ids), " ".join(example.images).encode()
            whole.update(seen + ids.tobytes())
            starts = _answer_starts(example)
            if seen:  # first the images alone, so that all questions about them stay together
                starts = [0, *(starts or [len(ids)])]
            self._hashes.extend(xxhash.xxh3_64_intdigest(seen + ids[:start].tobytes()) for start in starts)
        self._hashes.append(whole.intdigest())
        self._sizes.append(len(self._hashes) - before)

    @property
    def hashes(self) -> np.ndarray:
        return np.asarray(self._hashes)

    @property
    def wholes(self) -> np.ndarray:
        return self.hashes[np.cumsum(self._sizes) - 1]

    def generic_prompts(self) -> np.ndarray:
        """Such as "Hello" or "Write a poem": so many different rows have them that they identify none."""
        if self._strict:
            return self.hashes[:0]
        wholes = self.wholes
        pairs = np.unique(np.stack([self.hashes, np.repeat(wholes, self._sizes)], axis=1), axis=0)
        prompts, rows = np.unique(pairs[:, 0], return_counts=True)
        distinct = len(np.unique(wholes))
        return prompts[(rows > max(_MANY_ANSWERS, distinct / 10)) | ((rows == distinct) & (rows > 2))]

    def first_inputs(self) -> np.ndarray:
        """For each row, its first prompt that identifies it; or else all of it."""
        telling = np.flatnonzero(~np.isin(self.hashes, self.generic_prompts()))
        return self.hashes[telling[np.searchsorted(telling, np.cumsum(self._sizes) - self._sizes)]]

    def last_inputs(self, generic_prompts: np.ndarray) -> np.ndarray:
        last = self.hashes[np.cumsum(self._sizes) - np.minimum(self._sizes, 2)]
        return np.where(np.isin(last, generic_prompts), self.wholes, last)


def _answer_starts(example: Tokens) -> list[int]:
    if example.labels is None:
        return []
    trained = np.array(example.labels, dtype=np.int32) != IGNORED
    starts = np.flatnonzero(trained[1:] > trained[:-1]) + 1
    return starts[starts > 2].tolist()  # a BOS is no prompt, nor the token that a text goes on from


def random_split(groups: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Which rows to hold out. Those of one group stay together, so the count may fall a little short."""
    total = len(groups)
    count = share if isinstance(share, int) else max(1, round(share * total))
    if count >= total:
        raise InputError(f"data.eval takes {count:,} of the {total:,} rows, and leaves none to train on.")
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        raise InputError("data.eval: all rows have the same input, so none can be held out. Remove the key.")
    chosen = np.zeros(len(sizes), bool)
    # RandomState's sequence is the same in every version of NumPy.
    for group in group_of[np.random.RandomState(seed).permutation(total)]:
        if not chosen[group] and sizes[group] <= count:
            chosen[group] = True
            if not (count := count - sizes[group]):
                break
    if not chosen.any():
        chosen[sizes.argmin()] = True
    return chosen[group_of]


def also_in_training(given: RowHashes, training: RowHashes) -> np.ndarray:
    """Which rows of a given eval set ask what training answers."""
    return np.isin(given.last_inputs(training.generic_prompts()), training.hashes)
