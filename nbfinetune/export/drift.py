"""Measures how far a merged 16-bit model is from the quantised one that its adapter was trained on."""

import gc
from pathlib import Path
from typing import Any

import torch

from nbfinetune.data.store.images import ImageStore
from nbfinetune.data.store.rows import Rows
from nbfinetune.model.adapter_files import load_adapter
from nbfinetune.model.loading import four_bits, load_base
from nbfinetune.model.result import Result
from nbfinetune.model.scoring import predictions, vision_of
from nbfinetune.model.served import placement
from nbfinetune.plan.model_config import stays_quantised
from nbfinetune.progress import progress
from nbfinetune.runs.files import read_json
from nbfinetune.system import free_host_memory

_ROWS, _TOKENS = 16, 4096  # at most, so that a CPU takes minutes for a 7B model


def measure_drift(result: Result, merged: Path) -> str:
    recipe, plan = result.recipe, result.plan
    opening = "The adapter was trained on quantised weights, and is merged into unquantised ones."
    size = sum(path.stat().st_size for path in merged.glob("*.safetensors"))
    files = [path for name in ("eval", "train") if (path := result.folder.data / f"{name}.arrow").is_file()]
    if not files:
        return f"{opening} The drift was not measured: the run's tokens are on the host that trained it."
    if size * 1.2 > free_host_memory():
        return f"{opening} The drift was not measured: that takes {size * 1.2 / 1e9:.0f} GB of free memory."
    progress("Measuring the drift from the quantised model.")
    stored = Rows(files[0])
    count = max(int((stored.lengths[:_ROWS].cumsum() <= _TOKENS).sum()), 1)

    def measure(model: Any) -> tuple[float, torch.Tensor]:
        vision = (
            vision_of(result, model, ImageStore(result.folder.data).open) if plan.data.get("images") else None
        )
        losses, guesses = zip(
            *(predictions(model.eval(), stored[n], vision) for n in range(count)), strict=True
        )
        return float(torch.cat(losses).mean()), torch.cat(guesses)

    options = placement(merged)
    after, guessed_after = measure(load_base(merged, recipe, plan, **options))
    gc.collect()
    options.setdefault("device_map", {"": "cpu"})
    if not stays_quantised(read_json(result.base() / "config.json")):
        options["quantization_config"] = four_bits(options["dtype"], plan.engine == "fast")
    trained = load_adapter(load_base(result.base(), recipe, plan, **options), result.files)
    before, guessed_before = measure(trained)
    same = float((guessed_before == guessed_after).float().mean())
    rows = f"{count} {'held-out' if files[0].stem == 'eval' else 'training'} rows"
    return (
        f"{opening} Drift on {rows}: the loss goes from {before:.4f} to {after:.4f}, and {same:.1%} of "
        f"{len(guessed_after):,} predictions stay the same."
    )
