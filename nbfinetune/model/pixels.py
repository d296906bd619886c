"""Turns images into the tensors that a model's encoder takes, in threads, ahead of the step."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_OF_THE_TEXT = "input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"
_MOST_AHEAD, _BYTES_AHEAD = 64, 2**28


def _joined(parts: list[Tensor]) -> Tensor:
    """SmolVLM has a row of tiles for each image, and skips a tile of zeros."""
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(parts)
    return pad_sequence([part[0] for part in parts], batch_first=True)


class Pixels:
    def __init__(
        self, processor: Any, open_image: Callable[[str], Image.Image], model: Any, one_by_one: bool
    ) -> None:
        """Unless images can be processed `one_by_one` and then joined, they are only decoded ahead."""
        self._processor, self._open, self._one_by_one = processor, open_image, one_by_one
        self._model = model
        self._ahead: dict[str, Future] = {}
        self._threads, self._largest = ThreadPoolExecutor(2), 0
        processor.tokenizer("")  # its first call may change its settings, which threads must not do

    def prepare(self, names: Iterable[str]) -> None:
        """Starts on the first of these, and forgets all others."""
        count = min(_MOST_AHEAD, max(_BYTES_AHEAD // (self._largest or _BYTES_AHEAD), 2))
        self._ahead = {
            name: self._ahead.get(name) or self._threads.submit(self._prepared, name)
            for name in list(dict.fromkeys(names))[:count]
        }

    def of(self, names: Sequence[str]) -> dict[str, Any]:
        each = [self._ahead[name].result() if name in self._ahead else self._prepared(name) for name in names]
        if not self._one_by_one:
            return dict(self._processed(each).to(self._model.device))
        return {key: _joined([one[key].to(self._model.device) for one in each]) for key in each[0]}

    def _prepared(self, name: str) -> Any:
        image = self._open(name)
        if not self._one_by_one:
            self._largest = max(self._largest, 4 * image.width * image.height)
            return image
        found = self._processed([image])
        self._largest = max(self._largest, sum(each.nbytes for each in found.values()))
        return found

    def _processed(self, images: list[Image.Image]) -> Any:
        token = getattr(self._processor.image_token, "content", self._processor.image_token)
        found = self._processor(
            images=[images], text=[token * len(images)], padding=False, return_tensors="pt"
        )
        for key in _OF_THE_TEXT:
            found.pop(key, None)
        return found.to(dtype=self._model.dtype)
