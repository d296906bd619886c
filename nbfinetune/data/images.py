"""Stores a row's images, and gives each its place in the row's conversation."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from nbfinetune.data.formats.examples import IGNORED, Text, Tokens
from nbfinetune.data.formats.messages import Turn
from nbfinetune.data.rows import IMAGE_MARK, IMAGE_MARKS, BadRow, Notes, Row
from nbfinetune.data.store.images import ImageStore, image_token_id
from nbfinetune.data.template.image_tokens import ImageTokens, Size
from nbfinetune.recipe import Recipe

_SECONDS_BETWEEN_REPORTS = 3


class RowImages:
    def __init__(
        self, recipe: Recipe, model_dir: Path, folder: Path, notes: Notes, report: Callable[[str], None]
    ) -> None:
        self._recipe, self._model_dir, self._notes, self._report = recipe, model_dir, notes, report
        self._store, self.token_id = ImageStore(folder), image_token_id(model_dir)
        self._own: list[tuple[str, Size]] = []
        self._reported = time.monotonic()
        self.count = 0

    @cached_property
    def tokens(self) -> ImageTokens:
        return ImageTokens(self._recipe, self._model_dir, self._notes)

    def take(self, row: Row, may_fetch: bool, takes_images: bool) -> None:
        """The methods below then work on this row."""
        if row.images and (self.token_id is None or not takes_images):
            cause = (
                f"{self._recipe.model} reads only text. Choose a model that sees, such as "
                "HuggingFaceTB/SmolVLM-256M-Instruct"
                if self.token_id is None
                else "this task takes only text. For a label or a caption, use `task: chat`"
            )
            ignore = f". If the text makes sense alone, set `data.ignore: [{row.image_column}]`"
            raise BadRow(f"it has an image, but {cause}{ignore if row.image_column else ''}")
        self._own = [self._store.add(image, may_fetch) for image in row.images]
        self.count += len(self._own)
        if self._own and time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS:
            self._reported = time.monotonic()
            self._report(f"reading images: {self.count:,} so far")

    def placed(self, turns: list[Turn]) -> list[Turn]:
        """Images that the text does not place go before the first user turn's text."""
        marks = {mark for turn in turns for mark in IMAGE_MARK.findall(turn.content)}
        if any(turn.role != "user" and IMAGE_MARK.search(turn.content) for turn in turns):
            raise BadRow("it has an image in a turn that is not the user's. Move it to a user turn")
        if marks - set(IMAGE_MARKS[: len(self._own)]):
            raise BadRow(f"its text holds {max(marks)!a}, which is no character. Remove it")
        if marks and len(marks) < len(self._own):
            raise BadRow(
                f"it has {len(self._own)} images, but its text places only {len(marks)}. Write `<image>` "
                "once for each, or not at all"
            )
        if marks or not self._own:
            return turns
        if len(self._own) > len(IMAGE_MARKS):
            raise BadRow(f"it has over {len(IMAGE_MARKS)} images. Split it")
        if (first := next((turn for turn in turns if turn.role == "user"), None)) is None:
            raise BadRow("it has an image, but no user turn to put it in. Add one")
        return [
            replace(turn, content=IMAGE_MARKS[: len(self._own)] + turn.content) if turn is first else turn
            for turn in turns
        ]

    def written(self, text: Text, turns: list[Turn], whole: bool) -> Text:
        """With the images' tokens. `whole` says that the text is of all these turns."""
        if not (marks := [mark for turn in turns for mark in IMAGE_MARK.findall(turn.content)]):
            return text
        if whole and text.text.count(self.tokens.token) < len(marks):
            raise BadRow("the chat template would drop its images. Use the model's own template")
        names, sizes = zip(*(self._own[IMAGE_MARKS.index(mark)] for mark in marks), strict=True)
        return self.tokens.expanded(text._replace(images=names), list(sizes))

    def check_tokens(self, example: Tokens) -> None:
        if not example.images and self.token_id is not None and self.token_id in example.ids:
            raise BadRow(
                "its text has the model's image token, but it has no image. Add one, or remove the token"
            )

    def survive(self, whole: Tokens, cut: Tokens) -> bool:
        """Whether an example that was cut still learns something after its last image."""
        if not whole.images:
            return True
        last = len(whole.ids) - whole.ids[::-1].index(self.token_id or 0)
        return any(label != IGNORED for label in (cut.labels or [])[last:])
