"""The recipe's `data:` section."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from nbfinetune.recipe.exclude import row_ids
from nbfinetune.recipe.messages import explain
from nbfinetune.recipe.section import Count, Number, Section

ROLES = (
    *("messages", "system", "tools", "history", "prompt", "input", "reasoning", "completion"),
    *("text", "label", "chosen", "rejected", "input_ids", "labels", "image"),
)
FROZEN_PREFIX = "notebook-value-"  # of the files that hold notebook values once a run is launched
_SPLIT_NAME = re.compile(r"(train|test|val|valid|validation|dev|eval)(_\w+)?(\[.*\])?")
_NUMBER = re.compile(r"\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*(%?)\s*", re.I)
HOW_TO_READ = (
    "columns",
    "column_names",
    "ignore",
    "formatting_func",
    "sample_by",
    "encoding",
    "image_folder",
    "fetch_images",
)


def _as_names(value: Any) -> Any:
    """A list, or one text with commas. YAML reads a name such as 2024 or -1 as a number."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",")]
    value = [value] if isinstance(value, int | float) else value
    if not isinstance(value, list | tuple):
        return value
    return [str(name).lower() if isinstance(name, bool) else str(name) for name in value]


_Names = Annotated[list[str], BeforeValidator(_as_names)]


def normalized(name: str) -> str:
    """A column's or a key's name, whatever its letter case, spaces and hyphens."""
    return "_".join(name.casefold().replace("-", " ").split())


def is_section(value: Any) -> bool:
    """Whether a value holds recipe keys. A DatasetDict is a mapping too, but holds rows."""
    return isinstance(value, Section) or (isinstance(value, Mapping) and not hasattr(value, "with_format"))


class Source(Section):
    source: Any = None
    """A file, folder, glob, Hub id or notebook variable, or a list of sources to mix."""
    split: str | None = None
    """The split or Excel sheet to read, with an optional slice such as `train[:1%]`. Default: train."""
    config: str | None = None
    """The configuration of a Hub dataset."""
    revision: str | None = None
    """A branch, tag or commit of a Hub dataset."""
    columns: dict[str, str] = Field(default={})
    """Maps each part of an example to a column or a format string: `{prompt: q, completion: a}`."""
    column_names: _Names | None = None
    """Column names for a table with no header row: `[text, label]`."""
    ignore: _Names = Field(default=[])
    """Columns to ignore. It can also name keys of a turn, or of a turn's parts."""
    formatting_func: Any = None
    """Converts a row to a string, a list of messages or a row in a known format. None drops the row."""
    sample_by: Literal["line", "paragraph", "document"] = "document"
    """How to split a text file into rows."""
    encoding: str = "utf-8"
    """The encoding of text files, such as `cp1252` or `utf-16`."""
    image_folder: str | None = None
    """Where relative paths of images start. Default: the data file's folder."""
    fetch_images: bool = False
    """Download the images that rows give as http or https addresses."""
    limit: Count | None = None
    """Read only this many rows from the start of each source."""
    weight: Annotated[Number, Field(gt=0)] | None = None
    """In a list of sources: this one's share of the training rows, against the others'. Default: by size."""

    @field_validator("source")
    @classmethod
    def _path_rows_or_sources(cls, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, list | tuple) and value and _lists_sources(value):
            try:
                parts = [
                    Source.model_validate(item if is_section(item) else {"source": item}) for item in value
                ]
            except ValidationError as error:
                raise ValueError(f"in an item of the list, {explain(error, Source)}") from None
            if any(part.source is None or part.mixes for part in parts):
                raise ValueError("each item of the list must name one source")
            return parts
        if isinstance(value, int | float | bytes) or (isinstance(value, str) and not value.strip()):
            raise ValueError("must be a file, a folder, a hub id, a DataFrame, a Dataset or a list of dicts")
        return value

    @field_validator("columns", mode="before")
    @classmethod
    def _known_parts(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise ValueError("must say which column plays which part, such as {prompt: q, completion: a}")
        for role, column in value.items():
            if role not in ROLES:
                close = difflib.get_close_matches(str(role), ROLES, 1)
                hint = f"Did you mean {close[0]}?" if close else f"The parts are {', '.join(ROLES)}."
                raise ValueError(f"`{role}` is not a part of an example. {hint} Write `part: your column`")
            if not isinstance(column, str | int):
                raise ValueError(f'{role} must be a column, or a format string in quotes: "{{a}} {{b}}"')
        return {role: str(column) for role, column in value.items()}

    @field_validator("image_folder", mode="before")
    @classmethod
    def _path(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("encoding", mode="before")
    @classmethod
    def _text_encoding(cls, value: Any) -> str:
        try:
            "a".encode(str(value))
        except (LookupError, ValueError):
            raise ValueError("must be the name of an encoding, such as cp1252, utf-16 or gb18030") from None
        return str(value)

    @field_validator("formatting_func")
    @classmethod
    def _function(cls, value: Any) -> Any:
        if value is None or callable(value) or (isinstance(value, str) and FROZEN_PREFIX in value):
            return value
        raise ValueError("must be a function, such as $my_function. A format string goes under `columns`")

    @property
    def mixes(self) -> bool:
        return isinstance(self.source, list) and bool(self.source) and isinstance(self.source[0], Source)

    def parts(self) -> list["Source"]:
        """The single sources. Each takes from this section the keys that it does not set itself."""
        if not self.mixes:
            return [self]
        shared = [key for key in Source.model_fields if key != "source"]
        return [part.filled_from(self, *shared) for part in self.source]

    def filled_from(self, other: "Source", *keys: str) -> "Source":
        missing = [key for key in keys if key not in self.model_fields_set]
        return self.model_copy(update={key: getattr(other, key) for key in missing})


def _lists_sources(items: Any) -> bool:
    """A list of dicts is rows, unless every dict reads as a source: many datasets have a `source` column."""
    if not is_section(items[0]) and not isinstance(items[0], list):
        return items[0] is not None
    return all(
        "source" in item and set(item) <= set(Source.model_fields)
        if isinstance(item, Mapping) and is_section(item)
        else item is not None and not (isinstance(item, list) and item and "role" in item[0])
        for item in items
    )


class Data(Source):
    source: Any
    """A file, folder, glob, Hub id or notebook variable, or a list of sources to mix."""
    eval: Literal["auto"] | int | float | Source | None = "auto"
    """A fraction, a count, another source, `{split: test}` or 0. `auto` is a few of 500 or more rows."""
    exclude: Annotated[list[str], BeforeValidator(row_ids)] = Field(default=[])
    """Rows to leave out: some of `run.suspects()` or `run.rows`, or a list such as `[chats.jsonl:12]`."""
    on_bad_rows: Literal["stop", "skip"] = "stop"
    """Whether an unusable row stops the run, or is skipped and counted."""
    split_turns: bool = False
    """Make one example from each assistant turn. By default a chat is split only to keep its reasoning."""
    label_names: _Names | None = None
    """A classifier's classes, in order. Default: the labels found in the data."""
    max_pixels: Count | None = None
    """Scale larger images down to about this many pixels, in the export too. Default: 1,048,576."""

    @field_validator("label_names")
    @classmethod
    def _distinct_classes(cls, value: list[str] | None) -> list[str] | None:
        if value is not None and (len(value) < 2 or len(set(value)) < len(value)):
            raise ValueError("must list at least two classes, each once")
        return value

    @field_validator("eval", mode="before")
    @classmethod
    def _share_count_or_source(cls, value: Any) -> Any:
        if isinstance(value, str) and value == "auto":
            return value
        if isinstance(value, str) and (number := _NUMBER.fullmatch(value)):
            digits, percent = number.groups()
            value = float(digits) / 100 if percent else int(digits) if digits.isdigit() else float(digits)
        if value is None or value is False or (isinstance(value, int | float) and value == 0):
            return None
        if isinstance(value, int | float):
            if value is True or not (0 < value < 1 or (isinstance(value, int) and value > 0)):
                raise ValueError("must be a fraction below 1, a whole number of rows, or a source")
            return value
        if isinstance(value, str) and _SPLIT_NAME.fullmatch(value) and not os.path.exists(value):  # noqa: PTH110
            return Source(split=value)
        return Source.model_validate(value if is_section(value) else {"source": value})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.source is None:
            raise ValueError("name a source: a file, a folder, a hub id or a notebook value")
        if isinstance(self.eval, Source) and self.eval.source is None and not self.eval.split:
            raise ValueError("eval needs a `source` or a `split`")
        if self.weight or any(part.weight for part in self.eval_parts()):
            raise ValueError("`weight` belongs to an item in the list of training sources. Move or remove it")
        return self

    def eval_parts(self) -> list[Source]:
        """The sources of the eval rows, if they have their own. They are read as the training rows are."""
        if not isinstance(self.eval, Source):
            return []
        if self.eval.source is not None:
            return self.eval.filled_from(self, *HOW_TO_READ).parts()
        same = ("config", "revision", *HOW_TO_READ)
        return [
            self.eval.filled_from(part, *same).model_copy(update={"source": part.source})
            for part in self.parts()
        ]
