"""Questions for reinforcement learning: which of three words is an animal? They come with no model answer."""

import random
from typing import Any

_ANIMALS = "horse cat dog cow sheep lion tiger bear wolf rabbit goat zebra monkey snake frog duck".split()  # noqa: SIM905
_THINGS = "table cloud chair spoon lamp river pencil shoe door book bottle window carpet hammer piano".split()  # noqa: SIM905
_NEW_ANIMALS = "camel donkey eagle whale spider turtle deer fox".split()  # noqa: SIM905
_NEW_THINGS = "mirror bucket ladder pillow bridge candle wallet kettle".split()  # noqa: SIM905


def _questions(count: int, animals: list[str], things: list[str]) -> list[dict[str, Any]]:
    draw, rows = random.Random(0), []
    for _ in range(count):
        words = [animal := draw.choice(animals), *draw.sample(things, 2)]
        draw.shuffle(words)
        question = f"Which is an animal: {words[0]}, {words[1]} or {words[2]}?"
        rows.append({"question": question, "animal": animal, "words": words})
    return rows


def training_questions(count: int) -> list[dict[str, Any]]:
    """Each has the `question`, the `animal`, and all three `words`."""
    return _questions(count, _ANIMALS, _THINGS)


def held_out_questions(count: int) -> list[dict[str, Any]]:
    """With words that no training question has."""
    return _questions(count, _NEW_ANIMALS, _NEW_THINGS)
