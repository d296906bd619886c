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
from nbfinetune.data.template.tokenizer import load_tokenizer
from nbfinetune.plan.decide import longest_row_allowed
from nbfinetune.plan.hub import fetch_model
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
        if task.paired:
            pairs = zip(examples, examples, strict=True)  # stored one after the other
            examples = (chosen | {"rejected": rejected} for chosen, rejected in pairs)
        shown = list(itertools.islice(examples, limit))
    facts = asdict(prepared)
    for key in ("fingerprint", "stop_token_ids", "pad_token_id", "tools"):
        del facts[key]
    return facts | {"label_names": names, "max_length": max_length, "examples": shown}


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    for batch in store.batches(path):
        yield from batch.to_pylist()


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
