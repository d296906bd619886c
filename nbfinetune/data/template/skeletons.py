"""Saves the second, marked rendering for plain conversations of a shape that was seen before.

The real rendering is always made, and must equal the remembered frame around this row's texts.
"""

import itertools
from typing import Any, NamedTuple

from nbfinetune.data.formats.messages import Turn

_KEPT = 2_000
Spans = list[tuple[int, int]]


class Shape(NamedTuple):
    key: tuple[Any, ...]
    texts: list[str]
    """One for each turn, without the spaces around it."""

    @staticmethod
    def of(turns: list[Turn]) -> "Shape | None":
        key: list[Any] = []
        texts = []
        for turn in turns:
            core = turn.content.strip()
            if not core or turn.calls or turn.reasoning or turn.untrained or "</think>" in core:
                return None
            spaces = len(core) < len(turn.content) and turn.content.partition(core)[::2]
            key.append((turn.role, turn.trained, spaces))
            texts.append(core)
        return Shape(tuple(key), texts)


class Skeletons:
    def __init__(self) -> None:
        # The template's text before, between and after the turns; and for each span, its turn and how
        # far it reaches beyond that turn's text on either side.
        self._known: dict[tuple[Any, ...], tuple[list[str], list[tuple[int, int, int]]]] = {}

    def knows(self, shape: Shape) -> bool:
        return shape.key in self._known

    def learn(self, shape: Shape, text: str, cuts: list[int], spans: Spans) -> None:
        """`cuts` are the start and the end of each turn's text."""
        if len(self._known) < _KEPT and len(cuts) == 2 * len(shape.texts):
            frame = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])][::2]
            trained = [n for n, (role, on, _) in enumerate(shape.key) if role == "assistant" and on]
            reach = [
                (n, cuts[2 * n] - start, end - cuts[2 * n + 1])
                for n, (start, end) in zip(trained, spans, strict=True)
            ]
            self._known[shape.key] = frame, reach

    def spans(self, shape: Shape, text: str) -> Spans | None:
        """None if the template wrote this conversation in another way."""
        frame, reach = self._known[shape.key]
        parts = [""] * (2 * len(frame) - 1)
        parts[::2], parts[1::2] = frame, shape.texts
        if "".join(parts) != text:
            return None
        cuts = list(itertools.accumulate(map(len, parts)))
        return [(cuts[2 * n] - before, cuts[2 * n + 1] + after) for n, before, after in reach]
