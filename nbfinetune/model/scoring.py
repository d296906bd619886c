"""Loads the model before and after a run, one at a time, and scores rows with it."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import AutoTokenizer, set_seed

from nbfinetune.data.store.rows import IGNORED
from nbfinetune.errors import InputError
from nbfinetune.model.adapter_files import load_adapter
from nbfinetune.model.loading import load_base
from nbfinetune.model.result import Result
from nbfinetune.model.served import placement
from nbfinetune.model.vision import FeatureCache, Vision

T = TypeVar("T")
_POSITIONS_AT_ONCE = 128


def tokenizer_of(result: Result) -> Any:
    return AutoTokenizer.from_pretrained(result.files, trust_remote_code=result.recipe.trust_remote_code)


def vision_of(
    result: Result, model: Any, open_image: Callable[[str], Any], cache: FeatureCache | None = None
) -> Vision:
    """With the processor as trained."""
    if not getattr(model.config, "vision_config", None):
        raise InputError(f"The model of {result.folder.name} reads only text. Leave out the images.")
    return Vision.of(model.requires_grad_(False), result.files, open_image, cache)


def feature_caches(result: Result) -> dict[str, FeatureCache]:
    """For `base` and `tuned`. They share one if no adapter can have changed the encoder."""
    lora, base = result.recipe.lora, FeatureCache()
    differs = lora and (lora.vision or lora.modules_to_save or result.start()[1])
    return {"base": base, "tuned": FeatureCache() if differs else base}


def base_and_tuned(result: Result, work: Callable[[Any, str], T]) -> list[T]:
    """What `work` makes of the model that the run started from, and of the tuned one."""
    done, model, loaded = [], None, None
    for name, (weights, adapter) in (("base", result.start()), ("tuned", result.tuned())):
        if weights != loaded:
            model = None
            gc.collect()
            model = _load(result, weights)
        loaded = None if adapter else weights
        if adapter:
            model = load_adapter(model, adapter).eval()
        done.append(work(model, name))
    return done


def tuned_model(result: Result) -> Any:
    weights, adapter = result.tuned()
    return load_adapter(_load(result, weights), adapter).eval() if adapter else _load(result, weights)


def _load(result: Result, weights: Path) -> Any:
    set_seed(result.recipe.train.seed)  # a classifier's new head starts at random
    return load_base(weights, result.recipe, result.plan, **placement(weights))


@torch.no_grad()
def predictions(
    model: Any, row: dict[str, Any], vision: Vision | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each trained token of a row, or for its label: the loss, and the model's own first choice."""
    ids = torch.tensor(row["input_ids"], dtype=torch.long, device=model.device)[None]
    if "label" in row:
        logits, targets = model(input_ids=ids).logits, torch.tensor([row["label"]])
    else:
        labels = torch.tensor(row["labels"], dtype=torch.long)[1:]
        places = (labels != IGNORED).nonzero()[:, 0]
        kept = ids.shape[1] - int(places[0])  # the prompt's logits would be most of the memory
        seen = vision.inputs(ids, row.get("images", [])) if vision else {}
        logits = model(input_ids=ids, **seen, use_cache=False, logits_to_keep=kept).logits[0, -kept:-1]
        targets = labels[int(places[0]) :]
    pieces = zip(logits.split(_POSITIONS_AT_ONCE), targets.split(_POSITIONS_AT_ONCE), strict=True)
    loss = torch.nn.functional.cross_entropy
    losses = torch.cat([loss(x.float(), y.to(x.device), reduction="none").cpu() for x, y in pieces])
    return losses[targets != IGNORED], logits.argmax(-1).cpu()[targets != IGNORED]
