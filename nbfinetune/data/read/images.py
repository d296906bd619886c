"""Takes the images out of a row, in whichever layout it has them, and leaves a row of text."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nbfinetune.data.cells import is_blank, nested
from nbfinetune.data.rows import IMAGE_MARKS, BadRow, Row
from nbfinetune.errors import InputError
from nbfinetune.recipe.data import FROZEN_PREFIX, Source, normalized

IMAGE_FILE = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|avif)$", re.IGNORECASE)
_COLUMNS = "images", "image", "image_path", "image_paths", "image_url", "img", "picture", "photo"
_PART_TYPES = "image", "image_url", "input_image"
_ASKING = {
    "messages",
    "conversations",
    "conversation",
    "prompt",
    "question",
    "instruction",
    "query",
    "problem",
}
_ASKING |= {"input", "user", "chosen", "input_ids"}
_QUESTIONS = {
    **dict.fromkeys(["label", "class", "category"], "What is in this image?"),
    **dict.fromkeys(["text", "caption", "completion", "answer"], "Describe this image."),
}


class ImageFinder:
    def __init__(self, source: Source) -> None:
        mapping = dict(source.columns)
        self._named, self._ignored = mapping.pop("image", None), set(map(normalized, source.ignore))
        self._off = "text" in mapping and not self._named  # plain text, or a text to classify
        self._folder = Path(source.image_folder) if source.image_folder else None
        asked = mapping.get("prompt", "")
        self._question = mapping.pop("prompt") if re.fullmatch(r"[^{]* [^{]*[.?!:]", asked.strip()) else None
        """The same for all images."""
        self._answer, self._seen = None, False
        self._has_column = False
        """Once a row has had an image in a column, `<image>` in any row is a place for one."""
        if (
            self._named
            and mapping.keys() & {"label", "text"}
            and not mapping.keys() & {"prompt", "messages", "completion"}
        ):
            self._answer = mapping.pop("label", None) or mapping.pop("text")
        self.mapping = mapping
        """What is left of the source's `columns`."""

    def taken_from(self, row: Row, file: Path) -> Row:
        """`file` is the one that the row is from."""
        value = (
            {"messages": row.value} if isinstance(row.value, list) and _has_parts(row.value) else row.value
        )
        if self._off or not isinstance(value, dict):
            return row
        try:
            names = {
                normalized(str(name)): name for name in value if normalized(str(name)) not in self._ignored
            }
            column = self._column(names, value)
            images = self._listed(value[column]) if column else []
            self._has_column |= bool(images)
            has_parts = any(_has_parts(value[name]) for name in names.values())
            if not (column or self._has_column or self._question or has_parts):
                return row
            in_column = len(images)
            texts = {
                name: _marked(cell, images, iter(range(in_column)), self._has_column)
                if name in names.values()
                else cell
                for name, cell in value.items()
                if name != column
            }
            self._ask(texts, names, bool(images))
        except BadRow as problem:
            return row._replace(value=problem)
        located = tuple(self._located(image, file) for image in images)
        return row._replace(value=texts, images=located, image_column=column if in_column else None)

    def check_column_was_there(self, source: str) -> None:
        """After the last row, since one with no image may lack the key."""
        if self._named and not self._seen:
            raise InputError(f"data.columns.image: {source} has no column {self._named!r}. Check its name.")

    def _column(self, names: Mapping[str, str], value: Mapping[str, Any]) -> str | None:
        if self._named:
            self._seen = self._seen or normalized(self._named) in names
            return names.get(normalized(self._named))
        found = [names[name] for name in _COLUMNS if name in names]
        if not found and "file_name" in names and IMAGE_FILE.search(str(value[names["file_name"]])):
            return names["file_name"]  # as in an image folder's metadata
        if len(filled := [name for name in found if not is_blank(value[name])]) > 1:
            raise BadRow(
                f"both {filled[0]!r} and {filled[1]!r} could be the image. Set "
                f"`columns: {{image: {filled[0]}}}` and `ignore: [{filled[1]}]`"
            )
        return next(iter(filled or found), None)

    @staticmethod
    def _listed(cell: Any) -> list[Any]:
        cell = nested(cell, "images") if isinstance(cell, str) and cell.lstrip()[:1] == "[" else cell
        return [image for image in (cell if isinstance(cell, list) else [cell]) if not is_blank(image)]

    def _ask(self, texts: dict[str, Any], names: Mapping[str, str], has_image: bool) -> None:
        """An image with only a label or a caption becomes a question and its answer."""
        if not self._question and (not has_image or self.mapping.keys() & _ASKING or names.keys() & _ASKING):
            return
        wanted = (
            [self._answer or self.mapping.get("completion")]
            if self._answer or "completion" in self.mapping
            else _QUESTIONS
        )
        answer = next((names[key] for name in wanted if (key := normalized(name or "")) in names), None)
        if answer and "completion" not in self.mapping:
            texts["completion"] = texts.pop(answer)
        if answer or self._question:
            texts["prompt"] = self._question or _QUESTIONS.get(normalized(answer or ""), _QUESTIONS["text"])

    def _located(self, image: Any, file: Path) -> Any:
        while isinstance(image, dict):  # Parquet's {bytes, path}, or OpenAI's {url}
            if not (found := next((image[key] for key in ("bytes", "path", "url") if image.get(key)), None)):
                return image
            image = found
        if not isinstance(image, str) or re.match(r"data:|\w+://", image):
            return image
        path = Path(image.strip())
        if path.parts[:1] and path.parts[0].startswith(FROZEN_PREFIX):  # written beside a notebook's value
            return file.parent / path
        is_frozen = not file.name or FROZEN_PREFIX in str(file)
        return (self._folder or (Path.cwd() if is_frozen else file.parent)) / (
            path.expanduser() if image[:2] == "~/" else path
        )


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in _PART_TYPES


def _has_parts(cell: Any) -> bool:
    """Whether it is turns, of which one has an image in its content."""
    turns = cell if isinstance(cell, list) else [cell]
    contents = (turn.get("content") for turn in turns if isinstance(turn, dict))
    return any(isinstance(content, list) and any(map(_is_part, content)) for content in contents)


def _marked(value: Any, images: list[Any], unplaced: Iterator[int], has_column: bool) -> Any:
    """With a mark for each image part and `<image>`. `unplaced` are the column's images that await one."""

    def mark(number: int | None) -> str:
        if number is None:
            raise BadRow(
                "its text has more places for images than the row has images. Add one, or remove `<image>`"
            )
        if number >= len(IMAGE_MARKS):
            raise BadRow(f"it has over {len(IMAGE_MARKS)} images. Split it")
        return IMAGE_MARKS[number]

    if isinstance(value, str):
        return re.sub("<image>", lambda _: mark(next(unplaced, None)), value) if has_column else value
    if isinstance(value, list):
        return [_marked(item, images, unplaced, has_column) for item in value]
    if _is_part(value):
        if not (
            own := next((value[key] for key in ("image", "image_url", "url", "path") if value.get(key)), None)
        ):
            return {"type": "text", "text": mark(next(unplaced, None))}
        images += [] if own in images else [own]
        return {"type": "text", "text": mark(images.index(own))}
    if isinstance(value, dict):
        return {key: _marked(item, images, unplaced, has_column) for key, item in value.items()}
    return value
