"""Takes rows through recognition, the template and the tokenizer into a file, and counts what happens."""

import itertools
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from nbfinetune.data import store
from nbfinetune.data.chat import ChatWriter
from nbfinetune.data.examples import IGNORED, Example, Preference, Text, Tokens, columns_of, read_example
from nbfinetune.data.formats import Layout, recognise
from nbfinetune.data.messages import Conversation
from nbfinetune.data.rows import BadRow, Notes, Row
from nbfinetune.data.sources import Reader
from nbfinetune.data.tokenizer import known_stops, vocabulary_size
from nbfinetune.data.tokens import Encoder
from nbfinetune.errors import InputError
from nbfinetune.recipe import Recipe

_BATCH_ROWS, _BATCH_CHARACTERS = 512, 1_000_000
_CAUSES_SHOWN = 5
_BLANK = "Skipped {rows} with no text. A text file's row is a line, unless you set `sample_by: paragraph`."


def _numbers() -> array:
    return array("q")


@dataclass
class Tally:
    """What became of the rows of one file of examples. The arrays have an item for each stored example."""

    read: int = 0
    skipped: int = 0
    truncated: int = 0
    row_numbers: array = field(default_factory=_numbers)
    lengths: array = field(default_factory=_numbers)
    trained: array = field(default_factory=_numbers)
    labels: array = field(default_factory=_numbers)
    hashes: array = field(default_factory=lambda: array("Q"))
    prompt_hashes: array = field(default_factory=lambda: array("Q"))
    full_lengths: array = field(default_factory=_numbers)
    """Before truncation, and with the examples that it left nothing of."""


class Converter:
    def __init__(
        self, recipe: Recipe, task: str, tokenizer: Any, model_dir: Path, max_length: int, notes: Notes
    ) -> None:
        self._recipe, self._task, self._tokenizer = recipe, task, tokenizer
        self._model_dir, self._max_length, self._notes = model_dir, max_length, notes
        self._encoder = Encoder(tokenizer, task)
        self._vocabulary = vocabulary_size(model_dir, tokenizer)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or r"(?!)")
        self._causes: dict[str, None] = {}
        self.formats: dict[str, None] = {}
        self.label_numbers: dict[str, int] = {}
        """In the order met. They are renumbered once all are known."""

    @cached_property
    def chat(self) -> ChatWriter:
        if not self._tokenizer.chat_template:
            pairs = not self.formats.keys() & {"messages", "sharegpt", "preference"}
            raise InputError(
                f"{self._recipe.model} has no chat template, as is usual for a base model. "
                "Add `chat_template: plain` (or chatml, or a .jinja file), or use its instruct version."
                + (" With `task: text`, prompt and completion are joined as they are." if pairs else "")
            )
        stops = known_stops(self._model_dir, self._tokenizer)
        split_turns = self._recipe.data.split_turns and self._task == "chat"
        return ChatWriter(self._tokenizer, stops, split_turns, self._notes)

    @property
    def used_template(self) -> bool:
        return "chat" in vars(self)

    def convert(self, readers: list[Reader], path: Path) -> Tally:
        tally, classify = Tally(), self._task == "classify"
        with pa.ipc.new_stream(str(path), store.schema(classify)) as writer:
            for batch in self._batches(readers, tally):
                texts = [item for _, _, items in batch for item in items if isinstance(item, Text)]
                encoded = iter(self._encoder.encode(texts))
                kept: list[Tokens] = []
                for number, row, items in batch:
                    self._notes.row = row
                    examples = [next(encoded) if isinstance(item, Text) else item for item in items]
                    kept += self._keep(examples, number, row, tally)
                if kept:
                    writer.write_batch(
                        store.batch_of(kept, list(tally.labels[-len(kept) :]) if classify else None)
                    )
        return tally

    def _batches(self, readers: list[Reader], tally: Tally) -> Iterator[list[tuple[int, Row, list[Any]]]]:
        batch, size = [], 0
        for reader in readers:
            layouts: dict[tuple[str, ...], Layout] = {}
            before = tally.read
            for row in reader.rows():
                self._notes.row = row
                tally.read += 1
                try:
                    items = self._items(row, reader, layouts)
                except BadRow as problem:
                    self._bad(row, problem)
                    items = []
                if not items:
                    tally.skipped += 1
                    continue
                batch.append((tally.read, row, items))
                size += sum(len(item[0]) for item in items)
                if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                    yield batch
                    batch, size = [], 0
            if tally.read == before:
                raise InputError(
                    f"{reader.name} has no rows{' in that split' if reader.source.split else ''}."
                )
        yield batch

    def _bad(self, row: Row, problem: BadRow) -> None:
        cause = problem.sentence
        if self._recipe.data.on_bad_rows == "stop":
            raise InputError(f"{row.place}: {cause} To leave such rows out, set `data.on_bad_rows: skip`.")
        if len(self._causes) < _CAUSES_SHOWN:
            self._causes[cause] = None
        self._notes.count(f"Skipped {{rows}} as bad: {cause if cause in self._causes else 'other causes.'}")

    def _items(self, row: Row, reader: Reader, layouts: dict[tuple[str, ...], Layout]) -> list[Text | Tokens]:
        if row.value is None:
            dropped = reader.source.formatting_func is not None
            self._notes.count("formatting_func left out {rows}." if dropped else _BLANK)
            return []
        columns = columns_of(row.value)
        if (layout := layouts.get(names := tuple(columns))) is None:
            layout = recognise(names, reader.source.columns, self._recipe.task)
            if self._task not in layout.tasks:
                raise BadRow(f"it is in the format {layout.format}, which does not fit the task {self._task}")
            self._note_layout(layout, names, reader)
            layouts[names] = layout
        example = read_example(layout, columns, self._task)
        items = self._written(example)
        for item in items:
            if isinstance(item, Text) and not item.text.isascii():
                _check_unicode(item.text)
        return items

    def _note_layout(self, layout: Layout, names: tuple[str, ...], reader: Reader) -> None:
        self.formats[layout.format] = None
        if layout.format == "text" and len(names) > 1 and not reader.source.columns:
            others = ", ".join(name for name in names if name != layout.parts["text"])
            self._notes.say(f"Read as plain text, leaving out the columns {others}. `columns:` can use them.")

    def _written(self, example: Example) -> list[Text | Tokens]:
        if isinstance(example, Preference):
            if example.chosen == example.rejected:
                self._notes.count("The chosen and the rejected answer are the same in {rows}.")
            return self._written(example.chosen) + self._written(example.rejected)
        if isinstance(example, Conversation):
            for turn in example.turns:
                self._note_special(turn.content)
                if turn.role == "assistant" and turn.trained and not (turn.content.strip() or turn.calls):
                    self._notes.count("An answer is empty in {rows}, which teaches the model to say nothing.")
            return list(self.chat.write(example)) or [Tokens([], [])]
        if isinstance(example, Text):
            if not example.text.strip():
                self._notes.count("Skipped {rows} with no text.")
                return []
            self._note_special(example.text)
            if example.spans and not example.text[example.spans[0][0] :].strip():
                self._notes.count("An answer is empty in {rows}, which teaches the model to say nothing.")
        return [example]

    def _note_special(self, text: str) -> None:
        if found := self._special.search(text):
            self._notes.count(
                f"The special token {found[0]} is typed into the text of {{rows}}. "
                "The model sees it as that token, not as text."
            )

    def _keep(self, examples: list[Tokens], number: int, row: Row, tally: Tally) -> list[Tokens]:
        try:
            for example in examples:
                self._check_vocabulary(example)
        except BadRow as problem:
            self._bad(row, problem)
            tally.skipped += 1
            return []
        tally.full_lengths.extend(len(example.ids) for example in examples)
        too_long = any(len(example.ids) > self._max_length for example in examples)
        cut = [self._cut(example) for example in examples] if too_long else examples
        counts = [_trained_count(example) for example in cut]
        if not (all(counts) if self._task == "prefer" else any(counts)):
            tally.skipped += 1
            why = (
                f"within max_length ({self._max_length}). Raise `train.max_length`" if too_long else "in them"
            )
            self._notes.count(f"Skipped {{rows}} with no token to train on {why}.")
            return []
        if too_long:
            tally.truncated += 1
            self._notes.count(
                f"Truncated {{rows}} to max_length ({self._max_length} tokens); the end is lost."
            )
        for example, count in zip(cut, counts, strict=True):
            if count:
                self._count(example, count, number, tally)
        return list(itertools.compress(cut, counts))

    def _check_vocabulary(self, example: Tokens) -> None:
        labels = example.labels or []
        known = range(self._vocabulary)
        wrong = (
            [token for token in (min(example.ids), max(example.ids)) if token not in known]
            if example.ids
            else []
        )
        if not wrong and "tokens" in self.formats:
            wrong = [token for token in set(labels) if token != IGNORED and token not in known]
        if wrong:
            raise BadRow(
                f"the token id {wrong[0]} is outside the model's vocabulary of {self._vocabulary:,}. "
                "Use the tokenizer that belongs to this model"
            )

    def _cut(self, example: Tokens) -> Tokens:
        ids, limit = example.ids, self._max_length
        if example.labels is not None:
            return Tokens(ids[:limit], example.labels[:limit])
        closing = self._encoder.after if len(ids) > limit else []  # an encoder expects its separator
        return Tokens(ids[: limit - len(closing)] + closing, None, example.label)

    def _count(self, example: Tokens, trained: int, number: int, tally: Tally) -> None:
        tally.row_numbers.append(number)
        tally.lengths.append(len(example.ids))
        tally.trained.append(trained)
        tokens = array("i", example.ids)
        tally.hashes.append(xxhash.xxh3_64_intdigest(tokens))
        tally.prompt_hashes.append(xxhash.xxh3_64_intdigest(tokens[: _prompt_length(example)]))
        if example.label is not None:
            tally.labels.append(self.label_numbers.setdefault(example.label, len(self.label_numbers)))


def _trained_count(example: Tokens) -> int:
    if example.labels is None:
        return min(len(example.ids), 1)
    predicted = example.labels[1:]  # nothing comes before the first token to predict it from
    return len(predicted) - predicted.count(IGNORED)


def _prompt_length(example: Tokens) -> int:
    """The tokens before the last answer; all of them where the example has no prompt."""
    backwards = (example.labels or [])[::-1]
    end = next((n for n, label in enumerate(backwards) if label != IGNORED), 0)
    try:
        return len(backwards) - backwards.index(IGNORED, end)
    except ValueError:
        return len(example.ids)


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(
            f"it holds half of a character ({text[error.start]!a}), as when an emoji is cut"
        ) from None
