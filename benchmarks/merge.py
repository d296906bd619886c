"""Times the merge of a model of Llama 3.2 3B's shape, ours against PEFT's.

    python benchmarks/merge.py [--repeats 3] [--folder DIR]

It writes random bf16 weights and a rank-16 adapter on all linear layers, and needs 13 GB of disk and 10 GB
of memory. The arms take turns, each in a new process, and are timed after their imports, from the files
to the files. PEFT's arm is from_pretrained, merge_and_unload and save_pretrained.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from nbfinetune.compat import hide_deepspeed
from nbfinetune.export.fold import fold

SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def write_inputs(folder: Path) -> None:
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SHAPE)).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    noise = (0.02 * torch.randn(SHAPE["hidden_size"] * 8)).bfloat16()
    for parameter in model.parameters():
        parameter.data.copy_(noise[: parameter.shape[-1]])
    model.save_pretrained(folder / "base", max_shard_size="5GB")
    config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(folder / "adapter")


def ours(folder: Path) -> None:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "base"))
    (folder / "merged").mkdir()
    fold(model, folder / "base", folder / "adapter", torch.bfloat16, folder / "merged")


def peft(folder: Path) -> None:
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(folder / "base"), folder / "adapter"
    )
    model.merge_and_unload().save_pretrained(folder / "merged")


def measure(arm: str, folder: Path) -> None:
    began, cpu = time.perf_counter(), time.process_time()
    {"write_inputs": write_inputs, "ours": ours, "peft": peft}[arm](folder)
    seconds = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - cpu}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    found = seconds | {"peak_gb": peak / 1e9, "load": os.getloadavg()[0]}
    print(json.dumps({"arm": arm} | {name: round(value, 2) for name, value in found.items()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--arm", help=argparse.SUPPRESS)
    options = parser.parse_args()
    hide_deepspeed()
    if options.arm:
        return measure(options.arm, options.folder)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for arm in ["write_inputs", *["ours", "peft"] * options.repeats]:
            command = [sys.executable, __file__, "--arm", arm, "--folder", folder]
            subprocess.run(command, check=True, env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})
            shutil.rmtree(Path(folder, "merged"), ignore_errors=True)


if __name__ == "__main__":
    main()
