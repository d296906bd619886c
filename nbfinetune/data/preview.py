"""Shows what training would get: the examples are read back from the very files that it reads."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nbfinetune.data.formats.examples import IGNORED
from nbfinetune.data.formats.labels import RATINGS
from nbfinetune.data.prepare import prepared_folder
from nbfinetune.data.store import files as store
from nbfinetune.data.store.images import ImageStore, image_token_id
from nbfinetune.data.store.rows import open_rows
from nbfinetune.data.template.image_tokens import size_seen
from nbfinetune.data.template.tokenizer import load_tokenizer
from nbfinetune.pictures import thumbnail
from nbfinetune.plan.decide import longest_row_allowed
from nbfinetune.plan.hub import fetch_model
from nbfinetune.processor import load_processor
from nbfinetune.recipe.load import load_recipe
from nbfinetune.recipe.tasks import TASKS


def preview(recipe: dict[str, Any], limit: int | None) -> dict[str, Any]:
    """For a frozen recipe. `limit` is how many examples to return; all rows are counted."""
    loaded = load_recipe(recipe)
    model = fetch_model(loaded.model, loaded.revision)
    max_length = longest_row_allowed(loaded, model.config())
    with prepared_folder(loaded, model.tokenizer, max_length) as (folder, prepared):
        tokenizer = load_tokenizer(loaded, model.tokenizer)
        task = TASKS[prepared.task]
        names = RATINGS if task.rated else prepared.label_names
        examples = (_example(row, tokenizer, names) for row in _rows(folder / "train.arrow"))
        if prepared.images:
            shower = _Shower(folder, model.tokenizer)
            examples = (shower.example(row, tokenizer, names) for row in _rows(folder / "train.arrow"))
        if task.paired:
            pairs = zip(examples, examples, strict=True)  # stored one after the other
            examples = (chosen | {"rejected": rejected} for chosen, rejected in pairs)
        shown = list(itertools.islice(examples, limit))
        lengths = open_rows(folder / "train.arrow", prepared.task).lengths.tolist()
    facts = asdict(prepared)
    for key in ("fingerprint", "stop_token_ids", "pad_token_id", "tools", "special_token_ids", "vocab_size"):
        del facts[key]
    return facts | {"label_names": names, "max_length": max_length, "examples": shown, "lengths": lengths}


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    for batch in store.batches(path):
        yield from batch.to_pylist()


class _Shower:
    """Shows a row's images at the proportions that the model gets, with what each costs."""

    def __init__(self, folder: Path, model_dir: Path) -> None:
        from transformers import AutoConfig

        self._store, self._token = ImageStore(folder), image_token_id(model_dir)
        self._processor = load_processor(folder / "tokenizer", AutoConfig.from_pretrained(model_dir))

    def example(self, row: dict[str, Any], tokenizer: Any, label_names: list[str]) -> dict[str, Any]:
        token = tokenizer.convert_ids_to_tokens(self._token)
        example = _example(row, tokenizer, label_names)
        return example | {"images": list(map(self._image, row["images"].split())), "image_token": token}

    def _image(self, name: str) -> dict[str, Any]:
        image = self._store.open(name)
        seen = self._processor(
            images=[[image]], text=[str(self._processor.image_token)], add_special_tokens=False
        )
        size = size_seen(self._processor.image_processor, image, seen)
        facts = {
            "size": list(image.size),
            "seen_at": size and list(size),
            "tokens": len(seen["input_ids"][0]),
        }
        return facts | {"thumbnail": thumbnail(image.resize(size or image.size), 256)}


def _example(row: dict[str, Any], tokenizer: Any, label_names: list[str]) -> dict[str, Any]:
    ids = row["input_ids"]

    def decoded(count: int) -> str:
        # Always from the start: a piece decoded alone can lose the space before it.
        return tokenizer.decode(ids[:count], clean_up_tokenization_spaces=False)

    text = decoded(len(ids))
    example: dict[str, Any] = {"text": text, "trained": [], "spans": [], "tokens": len(ids)}
    if "label" in row:
        example["label"] = label_names[row["label"]]
    place = 0
    for trained, run in itertools.groupby(label != IGNORED for label in row.get("labels", ())):
        start, place = place, place + len(list(run))
        if trained:
            span = [len(decoded(start)), len(decoded(place))]
            example["spans"].append(span)
            example["trained"].append(text[span[0] : span[1]])
    return example
