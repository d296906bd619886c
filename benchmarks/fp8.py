"""What `train.fp8` does to a real model's eval loss. It needs no GPU: torch rounds to the same 8 bits.

    python benchmarks/fp8.py DATA [--model MODEL]

It trains rank-16 LoRA twice on the same rows, and evaluates without fp8, as a run does.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

from nbfinetune import Recipe
from nbfinetune.data.prepare import prepare
from nbfinetune.data.store.rows import Row, Rows
from nbfinetune.plan.hub import fetch_model
from nbfinetune.plan.memory.budget import Savings
from nbfinetune.train.device import Device
from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.fused import FusedDecoder
from nbfinetune.train.engines.fast.head import Head
from nbfinetune.train.strategies.replicated import one_gradient_buffer

STEPS, ROWS_PER_STEP, EVAL_ROWS = 40, 4, 48


def eval_losses(name: str, rows: Rows, held_out: Rows, fp8: bool) -> tuple[float, float]:
    """Before training, and after."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    decoder = FusedDecoder(model, plain, torch.float32, Device(), fp8)
    one_gradient_buffer(trained := [each for each in model.parameters() if each.requires_grad])
    optimizer = torch.optim.AdamW(trained, 5e-4, weight_decay=0)
    rates = get_linear_schedule_with_warmup(optimizer, 2, STEPS)

    def loss_of(chosen: list[Row]) -> torch.Tensor:
        decoder.take_adapters()
        batch = PackedBatch.of(chosen, Device())
        head = Head.of(model.config, plain, batch.targets, 256)
        return head.cross_entropy(decoder(batch, Savings()), model.lm_head.weight, 1 / len(batch.targets))[0]

    @torch.no_grad()
    def evaluate() -> float:
        model.eval()
        return float(loss_of([held_out[n] for n in range(len(held_out))]))

    before = evaluate()
    model.train()
    for step in range(STEPS):
        loss_of([rows[step * ROWS_PER_STEP + n] for n in range(ROWS_PER_STEP)]).backward()
        optimizer.step()
        rates.step()
        optimizer.zero_grad(set_to_none=False)
    return before, evaluate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        recipe = Recipe(model=options.model, data={"source": str(options.data.absolute()), "eval": EVAL_ROWS})
        prepare(recipe, fetch_model(options.model).tokenizer, Path(folder), 2048)
        data = [Rows(Path(folder, f"{split}.arrow")) for split in ("train", "eval")]
        for fp8 in (False, True):
            print(f"fp8: {fp8}. Eval loss:", *(f"{x:.4f}" for x in eval_losses(options.model, *data, fp8)))
