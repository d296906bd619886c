"""Takes the rows of a GRPO run into a file: each prompt's tokens, and the columns for its rewards."""

import itertools
import json
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from nbfinetune.data.cells import is_blank
from nbfinetune.data.convert import Converter, RowCounts, check_unicode
from nbfinetune.data.formats.examples import Text, Tokens, columns_of, read_prompt
from nbfinetune.data.formats.layouts import Layout, recognise_prompt
from nbfinetune.data.formats.messages import Turn
from nbfinetune.data.images import RowImages
from nbfinetune.data.read.sources import Reader
from nbfinetune.data.rows import IMAGE_MARK, BadRow, Notes, listed
from nbfinetune.data.store import files as store
from nbfinetune.data.store.rows import PromptFacts
from nbfinetune.data.template.tokenizer import frame
from nbfinetune.errors import InputError
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.data import normalized
from nbfinetune.recipe.freeze import plain_value
from nbfinetune.rewards.signatures import Needs

_BATCH_ROWS = 512
_OBSERVATION = (
    "7305918264409137"  # stands for the text that an environment adds. Digits survive any template.
)


def _message(turn: Turn) -> dict[str, Any]:
    calls = [{"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in turn.calls]
    return {"role": turn.role, "content": IMAGE_MARK.sub("", turn.content)} | (
        {"tool_calls": calls} if calls else {}
    )


class PromptConverter(Converter):
    def __init__(
        self,
        recipe: Recipe,
        needs: Needs,
        tokenizer: Any,
        model_dir: Path,
        max_length: int,
        notes: Notes,
        images: RowImages,
    ) -> None:
        super().__init__(recipe, "grpo", tokenizer, model_dir, max_length, notes, images)
        self._needs, self._has_environment = needs, bool(recipe.environment_factory)
        self._before = frame(tokenizer)[0]
        self._seen: dict[str, str] = {}
        self.formats["prompts"] = None

    def convert(self, readers: list[Reader], path: Path) -> RowCounts:
        counts, schema, self._seen = (
            RowCounts(),
            store.schema(self._task, self._images.token_id is not None),
            {},
        )
        prompts = self._prompts(readers, counts)
        with pa.ipc.new_stream(str(path), schema) as writer:
            while batch := list(itertools.islice(prompts, _BATCH_ROWS)):
                writer.write_batch(store.batch_of_prompts(batch, schema))
        for name in self._needs.columns if counts.lengths else ():
            if normalized(name) not in self._seen:
                raise self._no_column(name)
        return counts

    def _prompts(self, readers: list[Reader], counts: RowCounts) -> Iterator[tuple[Tokens, str]]:
        for reader in readers:
            layouts: dict[tuple[str, ...], Layout] = {}
            for row in self._rows(reader, counts):
                try:
                    columns = columns_of(row.value)
                    if (names := tuple(columns)) not in layouts:
                        layouts[names] = recognise_prompt(
                            names, reader.source, self._needs.named, self._has_environment
                        )
                        self._seen |= {normalized(name): name for name in names}
                    self._check_filled(columns)
                    self._images.take(row, reader.source.fetch_images, True)
                    prompt, facts = self._prompt(layouts[names], dict(columns), bool(reader.source.columns))
                except BadRow as problem:
                    self._leave_out(row, problem, counts)
                    continue
                ids, text = prompt.ids, json.dumps(facts, default=plain_value)
                # An environment can make different tasks of one prompt, from the other columns.
                of_columns = [zlib.crc32(text.encode()) >> 1] * self._has_environment
                counts.row_hashes.add([prompt._replace(ids=ids + of_columns)])
                for numbers, value in ((counts.sizes, 1), (counts.lengths, len(ids)), (counts.trained, 0)):
                    numbers.append(value)
                counts.full_lengths.append(len(ids))
                counts.excluded.append(self.exclusions.has(row))
                yield prompt, text
            counts.source_ends.append(len(counts.lengths))

    def _no_column(self, name: str) -> InputError:
        return InputError(
            f"{self._needs.columns[name]} takes `{name}`, but the data has no such column. Its columns are "
            f"{listed(self._seen.values(), 30)}. Rename the parameter, or give it a default."
        )

    def _check_filled(self, columns: Any) -> None:
        """With an empty answer, a check such as `endswith(answer)` would reward anything."""
        cells = {normalized(name): value for name, value in columns.items()}
        for name in self._needs.filled:
            if normalized(name) not in self._seen:
                raise self._no_column(name)
            if is_blank(cell := cells.get(normalized(name))) and not isinstance(cell, list | dict):
                raise BadRow(
                    f"its `{name}` is empty, and {self._needs.columns[name]} takes it. Fill it in, or give "
                    "that parameter a default"
                )

    def _prompt(self, layout: Layout, columns: dict[str, Any], mapped: bool) -> tuple[Tokens, PromptFacts]:
        turns = [
            self._special.checked(turn)
            for turn in self._images.placed(read_prompt(layout, columns, self._has_environment))
        ]
        while turns[-1].role == "assistant":
            turns.pop()
            self._notes.count("Left out the last answer of {rows}, since the model writes its own.")
        is_one_text = len(turns) == 1 and not self._needs.tools
        last, marked = max(n for n, turn in enumerate(turns) if turn.role == "user"), list(turns)
        if self._has_environment:
            marked[last] = replace(turns[last], content=turns[last].content + _OBSERVATION)
        if self._tokenizer.chat_template or not is_one_text:
            text = self.chat.write_prompt(marked, self._needs.tools)
        else:
            self._notes.say("The model has no chat template, so it continues each prompt as plain text.")
            text = (self._tokenizer.decode(self._before) if self._before else "") + marked[0].content
        check_unicode(text)
        written = self._images.written(Text(text), turns, whole=True)
        text, images = written.text, written.images
        ids = self._tokenizer(text.replace(_OBSERVATION, ""), add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        self._check_vocabulary(prompt := Tokens(ids, None, None, images))
        if len(ids) >= self._max_length:
            raise BadRow(
                f"the prompt has {len(ids):,} tokens, which leaves no room for a completion within "
                f"{self._max_length:,}. Shorten it, or raise `train.max_length` if that is set"
            )
        return prompt, PromptFacts(
            messages=list(map(_message, turns)),
            as_text=is_one_text
            and not mapped
            and isinstance(columns.get("prompt"), str)
            and IMAGE_MARK.sub("", turns[0].content) == columns["prompt"],
            around_observation=text.split(_OBSERVATION) if self._has_environment else [],
            columns={
                name: value for name, value in columns.items() if normalized(name) not in layout.ignored
            },
        )
