"""What a model needs beside its tokens to see images: pixels or features, token types, and positions."""

import inspect
import shutil
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from nbfinetune.compat import takes_image_features
from nbfinetune.model.lora_targets import tower_modules
from nbfinetune.model.pixels import Pixels
from nbfinetune.plan.fast_support import IMAGE_FAMILIES
from nbfinetune.processor import load_processor

_RECENT_BYTES = 2**28  # of features that stay in memory
_IMAGES_AT_ONCE = 16
_Features = tuple[Tensor, Tensor]
"""Of an image: as (layers, tokens, width), and its grid of patches if the model needs that."""


class FeatureCache:
    """A frozen encoder's features: the latest in memory, and in `folder` all that the disk has room for."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._recent = folder, OrderedDict[str, _Features]()
        self._reserve = 0
        if folder:
            folder.mkdir(exist_ok=True)
            self._reserve = shutil.disk_usage(folder).free // 2  # checkpoints come first

    def __contains__(self, name: str) -> bool:
        return name in self._recent or bool(self._folder and (self._folder / name).is_file())

    def get(self, name: str) -> _Features | None:
        if name in self._recent or not (self._folder and name in self):
            return self._recent.get(name)
        return torch.load(self._folder / name, "cpu", weights_only=True)

    def put(self, name: str, features: _Features, for_later: bool) -> None:
        self._recent[name] = features = features[0].cpu(), features[1].cpu()
        while sum(each[0].nbytes for each in self._recent.values()) > _RECENT_BYTES:
            self._recent.popitem(last=False)
        if for_later and self._folder and shutil.disk_usage(self._folder).free > self._reserve:
            torch.save(features, draft := self._folder / f"{uuid.uuid4().hex}.draft")
            draft.replace(self._folder / name)


class Vision:
    def __init__(
        self,
        model: Any,
        processor: Any,
        open_image: Callable[[str], Image.Image],
        cache: FeatureCache | None = None,
    ) -> None:
        """Images go by names, which `open_image` opens. With no `cache` the encoder runs in every pass."""
        self._whole = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._body, self.processor, self.open = self._whole.base_model, processor, open_image
        self.is_known = model.config.model_type in IMAGE_FAMILIES
        is_trained = any(
            p.requires_grad for module in tower_modules(self._whole) for p in module.parameters(False)
        )
        self._cache = cache if self.is_known and not is_trained and takes_image_features(self._body) else None
        self.reuses = False
        """Whether the images of the coming passes will be seen again in a later step."""
        self._pixels = Pixels(processor, open_image, self._whole, self.is_known)

    @classmethod
    def of(
        cls,
        model: Any,
        files: Path,
        open_image: Callable[[str], Image.Image],
        cache: FeatureCache | None = None,
    ) -> "Vision":
        """`files` has the processor's."""
        return cls(model, load_processor(files, model.config), open_image, cache)

    def decode_ahead(self, names: Iterable[str]) -> None:
        self._pixels.prepare(name for name in names if not (self._cache and name in self._cache))

    def inputs(self, ids: Tensor, names: Sequence[str]) -> dict[str, Any]:
        """For the model's forward, beside `ids`, which are (rows, tokens). `names` are in their order."""
        if not names:
            return {}
        parameters, is_image = (
            inspect.signature(self._body.forward).parameters,
            ids == self._whole.config.image_token_id,
        )
        found = {key: is_image.long() for key in ("token_type_ids", "mm_token_type_ids") if key in parameters}
        if self._cache is None:
            return found | self._pixels.of(names)
        features, grids = zip(*self._features(names), strict=True)
        return (
            found
            | {"mm_encoder_outputs": {"image": self._as_output(features)}}
            | ({"image_grid_thw": torch.stack(grids)} if grids[0].numel() else {})
        )

    def positions(self, ids: Tensor, lengths: list[int], inputs: dict[str, Any]) -> Tensor | None:
        """For rows end to end, if an image's tokens have a height and a width (M-RoPE): (3, 1, tokens)."""
        if "image_grid_thw" not in inputs:
            return None
        rows = torch.nn.utils.rnn.pad_sequence(list(ids[0].cpu().split(lengths)), batch_first=True)
        mask = torch.arange(rows.shape[1]) < torch.tensor(lengths)[:, None]
        options = {
            "mm_token_type_ids": (rows == self._whole.config.image_token_id).long(),
            "attention_mask": mask,
        }
        found = self._body.get_rope_index(rows, image_grid_thw=inputs["image_grid_thw"].cpu(), **options)[0]
        return found[:, mask][:, None].to(ids.device)

    @torch.no_grad()
    def _features(self, names: Sequence[str]) -> list[_Features]:
        assert self._cache
        found = {name: self._cache.get(name) for name in dict.fromkeys(names)}
        missing, device = [name for name, held in found.items() if held is None], self._whole.device
        # A CPU gains nothing from a batch, and without one an image's features do not depend on the others.
        size = 1 if device.type == "cpu" else _IMAGES_AT_ONCE
        for batch in (missing[start : start + size] for start in range(0, len(missing), size)):
            pixels = self._pixels.of(batch)
            output = self._body.get_image_features(**pixels, return_dict=True)
            layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
            grids = pixels.get("image_grid_thw", torch.empty(len(batch), 0))
            for name, grid, *own in zip(batch, grids, *layers, strict=True):
                found[name] = new = torch.stack(own), grid.clone()
                self._cache.put(name, new, self.reuses)
        return [(held[0].to(device), held[1].to(device)) for name in names if (held := found[name])]

    def _as_output(self, features: Sequence[Tensor]) -> Any:
        first, *deeper = zip(*features, strict=True)
        output = BaseModelOutputWithPooling(
            pooler_output=torch.stack(first) if self._whole.config.model_type == "gemma3" else first
        )
        output.deepstack_features = deeper
        return output
