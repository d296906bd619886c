"""Fits examples to the longest row allowed. Only a `max_length` that the user gave loses anything."""

from nbfinetune.data.formats.examples import IGNORED, Tokens
from nbfinetune.data.rows import BadRow, LeftOut


class Emptied(LeftOut):
    """The cut took all of the answer, or all that sets a pair's answers apart."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"Skipped {{rows}} with nothing to learn within max_length ({limit:,} tokens).")


def trained_count(example: Tokens) -> int:
    if example.labels is None:
        return min(len(example.ids), 1)
    predicted = example.labels[1:]  # nothing comes before the first token to predict it from
    return len(predicted) - predicted.count(IGNORED)


def continued(document: Tokens, width: int, opening: list[int]) -> list[Tokens]:
    """A document in rows that train each of its tokens once. `opening` is the tokenizer's BOS, if any."""
    ids, labels = document.ids, document.labels or []
    opening = opening if len(opening) + 2 <= width else []
    rows, step = [Tokens(ids[:width], labels[:width])], width - len(opening) - 1
    for start in range(width, len(ids), step):
        # The last token of the row before comes again, untrained, to predict the first new one from.
        context = [*opening, ids[start - 1]]
        part = slice(start, start + step)
        rows.append(Tokens(context + ids[part], [IGNORED] * len(context) + labels[part]))
    return rows


def cut(example: Tokens, limit: int, closing: list[int]) -> Tokens:
    """`closing` is the separator that an encoder expects after a text."""
    if len(example.ids) <= limit:
        return example
    if example.labels is not None:
        return Tokens(example.ids[:limit], example.labels[:limit], example.label, example.images)
    return Tokens(example.ids[: limit - len(closing)] + closing, None, example.label)


def beyond_context(length: int, context: int) -> BadRow:
    return BadRow(
        f"it has {length:,} tokens, and the model's context holds {context:,}. Shorten it, or use a model "
        f"with a longer context. To cut off the ends of such rows, set `train.max_length: {context}`"
    )
