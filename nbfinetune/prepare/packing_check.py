"""Finds out whether `fast` trains a model as the model's own code would, before the engine is chosen.

A miniature of the model runs a few rows end to end, and then each row alone. If the outputs or the gradients
differ, rows leak into each other, or the model does something that `fast` does not know.
"""

import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor

from nbfinetune.data.store.rows import IGNORED, Row
from nbfinetune.model.lora_targets import Targets
from nbfinetune.model.miniature import VOCABULARY, miniature
from nbfinetune.plan.memory.budget import Savings
from nbfinetune.recipe import Lora
from nbfinetune.train.device import Device
from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.head import Head
from nbfinetune.train.engines.fast.stock import StockDecoder
from nbfinetune.train.strategies.replicated import one_gradient_buffer

_LENGTHS = 13, 41, 5  # below and above a miniature's windows
_TOLERANCE = 1e-4  # rounding in fp32 gives about 1e-6, and a leak 1e-2 or more


def against_packing(
    kind: Any, config: Any, lengths: Sequence[int] = _LENGTHS, with_lora: bool = True, on_gpu: bool = False
) -> str | None:
    """Why `fast` cannot train the model that the Auto class `kind` makes of `config`. It runs on the CPU."""
    draw = np.random.RandomState(0)
    rows = [{"input_ids": (ids := draw.randint(3, VOCABULARY, n)), "labels": ids} for n in lengths]
    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        try:
            model = _adapted(miniature(kind, config)) if with_lora else miniature(kind, config)
            one_gradient_buffer([parameter for parameter in model.parameters() if parameter.requires_grad])
            expected = _with_gradient(model, _alone(model, rows))
        except Exception as error:
            return f"a small copy of the model could not be made to check it ({_short(error)})"
        try:
            found = _with_gradient(model, _packed(model, rows, on_gpu))
        except Exception as error:
            return f"the model's layers do not take unpadded rows ({_short(error)})"
    for name, ours, theirs in zip(("outputs", "gradients"), found, expected, strict=True):
        if not (error_size := float((ours - theirs).norm() / theirs.norm())) <= _TOLERANCE:
            return f"on unpadded rows its {name} differ from the model's own by {error_size:.2%}"
    return None


def _short(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:80]}"


def _adapted(model: Any) -> Any:
    """`fast` applies adapters in its own way, and has its own code for frozen norms and MLPs."""
    config = LoraConfig(r=4, init_lora_weights=False, **asdict(Targets.of(model, Lora())))
    return inject_adapter_in_model(config, model)


def _as_the_kernel(batch: PackedBatch, *given: Any) -> Tensor:
    """The GPU's attention sees no mask: only the window, the scale and the sinks that the layer names."""
    heads = plain.Heads(given[0].shape[3], *given[3:])
    rows = zip(*(x.split(batch.lengths, dim=2) for x in given[:3]), strict=True)
    return torch.cat([plain.attend_to_row(q, k, v, heads).transpose(1, 2) for q, k, v in rows], dim=1)


def _alone(model: Any, rows: list[Row]) -> Tensor:
    """A classifier's logits, or else the tokens' log-probabilities."""
    found = []
    for row in rows:
        logits = model(input_ids=(ids := torch.from_numpy(row["input_ids"])[None]), use_cache=False).logits[0]
        found.append(logits if logits.ndim == 1 else logits[:-1].log_softmax(-1).gather(1, ids.T[1:])[:, 0])
    return torch.cat(found)


def _packed(model: Any, rows: list[Row], on_gpu: bool) -> Tensor:
    head = model.get_output_embeddings()
    if head is None:
        rows = [row | {"labels": np.append(np.full_like(row["labels"], IGNORED), 0)} for row in rows]
    decoder, batch = StockDecoder(model, plain, torch.float32, Device()), PackedBatch.of(rows, Device())
    decoder.attend = _as_the_kernel if on_gpu else None
    decoder.take_adapters()
    hidden = decoder(batch, Savings(recomputed=len(decoder.layers) - 1))
    if head is None:
        return model.score(hidden).flatten()
    return Head.of(model.config, plain, batch.targets, 32).log_probs(hidden, head.weight)


def _with_gradient(model: Any, outputs: Tensor) -> tuple[Tensor, Tensor]:
    (outputs * torch.linspace(1, 2, len(outputs))).sum().backward()
    gradient = torch.cat(
        [parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad]
    )
    model.zero_grad(set_to_none=False)
    return outputs.detach(), gradient
