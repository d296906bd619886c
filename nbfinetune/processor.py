"""Loads a model's image processor. A registered model carries a copy of this file, as of pictures.py."""

import inspect
from pathlib import Path
from typing import Any

import transformers


def load_processor(folder: Path, config: Any = None) -> Any:
    """Without its parts for video and sound, which would need torchvision. `config` is the model's."""
    kind = transformers.PROCESSOR_MAPPING[type(config or transformers.AutoConfig.from_pretrained(folder))]
    parts: dict[str, Any] = dict.fromkeys(kind.get_attributes())
    parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder)
    parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    known, saved = inspect.signature(kind.__init__).parameters, kind.get_processor_dict(folder)[0]
    for_images = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return for_images(**{key: value for key, value in saved.items() if key in known} | parts)
