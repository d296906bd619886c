"""Takes rows through recognition, the template and the tokenizer into a file, and counts what happens."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from nbfinetune.data import lengths
from nbfinetune.data.formats.examples import (
    IGNORED,
    SAME_ANSWERS,
    Example,
    Preference,
    Rated,
    Text,
    Tokens,
    columns_of,
    read_example,
)
from nbfinetune.data.formats.labels import RATINGS, Classes
from nbfinetune.data.formats.layouts import Layout, recognise
from nbfinetune.data.formats.messages import Conversation
from nbfinetune.data.images import RowImages
from nbfinetune.data.origins import Exclusions, OriginWriter
from nbfinetune.data.read.sources import Reader
from nbfinetune.data.read.textfiles import NO_TEXT
from nbfinetune.data.rows import IMAGE_MARK, BadRow, LeftOut, Notes, Row, listed
from nbfinetune.data.store import files as store
from nbfinetune.data.store.holdout import RowHashes
from nbfinetune.data.template.chat import ChatWriter
from nbfinetune.data.template.special import SpecialTokens
from nbfinetune.data.template.tokenizer import known_stops, own_tokens, vocabulary_size
from nbfinetune.data.template.tokens import Encoder
from nbfinetune.errors import InputError
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.recipe.train import USUAL_LENGTH

_BATCH_ROWS, _BATCH_CHARACTERS = 512, 1_000_000
_CAUSES_SHOWN = 5
_UNTRAINED = "Left out {rows} in which nothing is marked to be trained."
_Item = Text | Tokens


def _numbers() -> array:
    return array("q")


@dataclass
class RowCounts:
    """What became of the rows of one file of examples. The arrays have an item for each stored example."""

    read: int = 0
    skipped: int = 0
    truncated: int = 0
    emptied: int = 0
    """Rows that the cut left with nothing to learn. They count as skipped too."""
    tokens_lost: int = 0
    lengths: array = field(default_factory=_numbers)
    trained: array = field(default_factory=_numbers)
    labels: array = field(default_factory=_numbers)
    full_lengths: array = field(default_factory=_numbers)
    """Before truncation, and with the examples that it left nothing of."""
    sizes: array = field(default_factory=_numbers)
    """For each row that was kept, how many examples it gave."""
    excluded: array = field(default_factory=_numbers)
    """For each row that was kept, whether `data.exclude` names it. It goes once the eval rows are chosen."""
    source_ends: list[int] = field(default_factory=list)
    """How many examples there were at the end of each source."""
    row_hashes: RowHashes = field(default_factory=RowHashes)


class Converter:
    def __init__(
        self,
        recipe: Recipe,
        task: str,
        tokenizer: Any,
        model_dir: Path,
        max_length: int,
        notes: Notes,
        images: RowImages,
    ) -> None:
        self._recipe, self._tokenizer = recipe, tokenizer
        self._task_name, self._task = task, TASKS[task]
        self._max_length, self._notes = max_length, notes
        self._images = images
        self._may_cut = recipe.train.max_length is not None
        self._stops = known_stops(model_dir, tokenizer)
        self._encoder = Encoder(tokenizer, self._task)
        self._vocabulary = max(
            vocabulary_size(model_dir, tokenizer), *(n + 1 for n in own_tokens(recipe, tokenizer)), 0
        )
        self._special = SpecialTokens(tokenizer, self._stops, notes)
        self._causes: dict[str, None] = {}
        self.exclusions = Exclusions(recipe.data.exclude)
        self.formats: dict[str, None] = {}
        self.classes = Classes(RATINGS if self._task.rated else recipe.data.label_names)

    @cached_property
    def chat(self) -> ChatWriter:
        if not self._tokenizer.chat_template:
            pairs = self._task.imitates and not self.formats.keys() & {"messages", "sharegpt"}
            raise InputError(
                f"{self._recipe.model} has no chat template, as is usual for a base model. "
                "Add `chat_template: plain` (or chatml, or a .jinja file), or use its instruct version."
                + (" With `task: text`, prompt and completion are joined as they are." if pairs else "")
            )
        split_turns = self._recipe.data.split_turns and self._task.imitates
        writer = ChatWriter(self._tokenizer, self._stops, split_turns, self._notes)
        self._special.learn(writer.probe)
        return writer

    @property
    def used_template(self) -> bool:
        return "chat" in vars(self)

    def convert(self, readers: list[Reader], path: Path) -> RowCounts:
        counts, schema = (
            RowCounts(row_hashes=RowHashes(strict=self._task.rated)),
            store.schema(self._task, self._images.token_id is not None),
        )
        with pa.ipc.new_stream(str(path), schema) as writer, closing(OriginWriter(path)) as origins:
            for reader in readers:
                for batch in self._batches(reader, counts):
                    if kept := self._tokenised(batch, counts, origins):
                        writer.write_batch(store.batch_of(kept, list(counts.labels[-len(kept) :]), schema))
                counts.source_ends.append(len(counts.lengths))
        return counts

    def _tokenised(
        self, batch: list[tuple[Row, list[_Item]]], counts: RowCounts, origins: OriginWriter
    ) -> list[Tokens]:
        texts = [item for _, items in batch for item in items if isinstance(item, Text)]
        encoded = iter(self._encoder.encode(texts))
        kept: list[Tokens] = []
        for row, items in batch:
            self._notes.row = row
            examples = [
                next(encoded)._replace(images=item.images) if isinstance(item, Text) else item
                for item in items
            ]
            try:
                fitted = self._fitted(items[0], examples, counts)
            except BadRow as problem:
                self._leave_out(row, problem, counts)
                continue
            kept += self._counted(fitted, counts)
            counts.excluded.append(self.exclusions.has(row))
            for shown in self._shown(items if fitted == examples else fitted):
                origins.add(row, *shown)
        return kept

    def _shown(self, items: Sequence[_Item]) -> list[tuple[str, str, str]]:
        """Each example's prompt, answer and `other` text. One that was cut is read back from its tokens."""
        pairs = list(map(self._prompt_and_answer, items))
        if self._task.paired:
            return [(*pairs[0], pairs[1][1])]
        other = items[0].label or "" if self._task.rated else ""
        return [(*pair, other) for pair in pairs]

    def _prompt_and_answer(self, item: _Item) -> tuple[str, str]:
        if isinstance(item, Tokens):
            labels = item.labels or [IGNORED] * len(item.ids)
            context = [token for token, label in zip(item.ids, labels, strict=True) if label == IGNORED]
            trained = [label for label in labels if label != IGNORED]
            prompt, answer = (
                self._tokenizer.decode(ids, skip_special_tokens=True) for ids in (context, trained)
            )
        elif item.spans:
            prompt = item.text[: item.spans[0][0]] if item.asked is None else item.asked
            answer = "\n".join(self._special.without_stops(item.text[start:end]) for start, end in item.spans)
        else:
            prompt, answer = (item.text, "") if self._task.classifies else ("", item.text)
        return prompt, item.label or "" if self._task.classifies else answer

    def _batches(self, reader: Reader, counts: RowCounts) -> Iterator[list[tuple[Row, list[_Item]]]]:
        batch, size = [], 0
        layouts: dict[tuple[str, ...], Layout] = {}
        for row in self._rows(reader, counts):
            try:
                items = self._items(row, reader, layouts)
            except BadRow as problem:
                self._leave_out(row, problem, counts)
                continue
            batch.append((row, items))
            size += sum(len(item[0]) for item in items)
            if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        yield batch

    def _rows(self, reader: Reader, counts: RowCounts) -> Iterator[Row]:
        before = counts.read
        for row in reader.rows():
            self._notes.row = row
            counts.read += 1
            yield row
        if counts.read == before:
            raise InputError(f"{reader.name} has no rows{' in that split' if reader.source.split else ''}.")

    def _leave_out(self, row: Row, problem: BadRow, counts: RowCounts) -> None:
        counts.skipped += 1
        if self.exclusions.has(row):
            return
        if isinstance(problem, LeftOut):
            self._notes.count(str(problem), warning=isinstance(problem, lengths.Emptied))
            return
        cause = problem.sentence
        if self._recipe.data.on_bad_rows == "stop":
            raise InputError(f"{row.place}: {cause} To leave such rows out, set `data.on_bad_rows: skip`.")
        if len(self._causes) < _CAUSES_SHOWN:
            self._causes[cause] = None
        shown = cause if cause in self._causes else "other causes."
        self._notes.count(f"Skipped {{rows}} as bad: {shown}", warning=True)

    def _items(self, row: Row, reader: Reader, layouts: dict[tuple[str, ...], Layout]) -> list[_Item]:
        columns = columns_of(row.value)
        self._images.take(row, reader.source.fetch_images, self._task.chats)
        if (layout := layouts.get(names := tuple(columns))) is None:
            layout = recognise(names, reader.source, self._recipe.task)
            if (task := self._task_name) not in layout.tasks and not (
                reader.is_text_among_chats and layout.format == "text"
            ):
                raise BadRow(f"it is in the format {layout.format}, which does not fit the task {task}")
            if self._recipe.chat_template == "alpaca":
                layout = replace(layout, input_heading="### Input:\n")
            self.formats[layout.format] = None
            if layout.unused and layout.unused.names and not layouts:
                self._notes.say(f"Columns not used: {listed(layout.unused.names)}.")
            layouts[names] = layout
        items = self._written(read_example(layout, columns, self._task))
        for item in items:
            if isinstance(item, Text) and not item.text.isascii():
                check_unicode(item.text)
        return items

    def _written(self, example: Example) -> list[_Item]:
        if isinstance(example, Preference):
            sides = self._written(example.chosen) + self._written(example.rejected)
            if len(sides) > 2:
                raise BadRow(
                    "the chat template drops a part of the earlier answers in which the two sides differ. "
                    "Let them differ in their last turn only"
                )
            return sides
        if isinstance(example, Rated):
            text, *more = self._written(example.conversation)
            if more:
                raise BadRow(
                    "the chat template drops a part of the completion's earlier turns. "
                    "Let the completion be one turn, and move the others into the prompt"
                )
            return [text._replace(label=example.label)]
        if isinstance(example, Conversation):
            writer = self.chat
            turns = [self._special.checked(turn) for turn in self._images.placed(example.turns)]
            if not (texts := writer.write(replace(example, turns=turns))):
                raise LeftOut(_UNTRAINED)
            said = [turn.content for turn in turns if turn.role == "user"]
            return [
                self._images.written(text, turns, whole=len(texts) == 1)._replace(
                    asked=IMAGE_MARK.sub(
                        "", "\n".join(own for own in said if len(texts) == 1 or own.strip() in text.text)
                    )
                )
                for text in texts
            ]
        if example.label is not None:
            example = example._replace(label=self.classes.name(example.label))
        if isinstance(example, Tokens):
            if self._notes.row and self._notes.row.images:
                raise BadRow("it is tokenised already, and has images. Give its messages instead")
            return [example]
        if not example.text.strip():
            empty = BadRow("the text is empty. Fill it in, or remove the row")
            raise LeftOut(str(NO_TEXT)) if example.label is None else empty
        return [self._special.with_one_ending(example)]

    def _fitted(self, item: _Item, examples: list[Tokens], counts: RowCounts) -> list[Tokens]:
        """What is stored of one row. `item` is its first example as it was before tokenising."""
        for example in examples:
            self._check_vocabulary(example)
        if not any(map(lengths.trained_count, examples)):
            raise LeftOut(_UNTRAINED)
        first, limit = examples[0], self._max_length
        if self._task.paired and first.ids == examples[1].ids:
            raise BadRow(SAME_ANSWERS)
        if isinstance(item, Text) and item.spans is None and item.label is None:
            width = limit if self._may_cut else min(limit, USUAL_LENGTH)
            examples = lengths.continued(first, width, self._encoder.before)
        elif isinstance(item, Tokens) and first.labels and first.labels[1:] == first.ids[1:]:
            examples = lengths.continued(first, limit, [])
        full = [len(example.ids) for example in examples]
        if max(full) > limit and not self._may_cut:
            raise lengths.beyond_context(max(full), limit)
        counts.full_lengths.extend(full)
        if max(full) <= limit:
            return examples
        kept = [lengths.cut(example, limit, self._encoder.after) for example in examples]
        kept = list(itertools.compress(kept, map(self._images.survive, examples, kept)))
        kept = list(itertools.compress(kept, map(lengths.trained_count, kept)))
        if self._task.paired and (len(kept) < 2 or kept[0].ids == kept[1].ids):
            kept = []
        counts.tokens_lost += sum(full) - sum(len(example.ids) for example in kept)
        if not kept:
            counts.emptied += 1
            raise lengths.Emptied(limit)
        counts.truncated += 1
        return kept

    def _check_vocabulary(self, example: Tokens) -> None:
        self._images.check_tokens(example)
        labels = example.labels or []
        known = range(self._vocabulary)
        # An image's token may have no embedding, since the image's features take its place.
        ids = set(example.ids) - {self._images.token_id} if example.images else example.ids
        wrong = [token for token in (min(ids), max(ids)) if token not in known] if ids else []
        if not wrong and "tokens" in self.formats:
            wrong = [token for token in set(labels) if token != IGNORED and token not in known]
        if wrong:
            raise BadRow(
                f"the token id {wrong[0]} is outside the model's vocabulary of {self._vocabulary:,}. "
                "Use the tokenizer that belongs to this model"
            )

    def _counted(self, examples: list[Tokens], counts: RowCounts) -> list[Tokens]:
        counts.sizes.append(len(examples))
        counts.row_hashes.add(examples)
        for example in examples:
            counts.lengths.append(len(example.ids))
            counts.trained.append(lengths.trained_count(example))
            if example.label is not None:
                counts.labels.append(self.classes.number(example.label))
        return examples


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(
            f"it holds half of a character ({text[error.start]!a}), as when an emoji is cut"
        ) from None
