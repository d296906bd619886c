"""Trains with Unsloth or plain TRL, as their own examples do, and writes what it measured. Run by speed.py.

python benchmarks/peer.py SETTINGS_AS_JSON
"""

import inspect
import json
import sys
import time
from pathlib import Path
from typing import Any


def give_peers_flash_attention() -> None:
    """Without this the peers run far below their real speed on torch 2.11.

    There SDPA picks cuDNN, which plans anew for each sequence length, and Unsloth uses torch's
    variable-length flash kernel only if it has the `enable_gqa` argument of torch 2.12.
    """
    import torch
    from torch.nn.attention import varlen

    def varlen_attn(q, k, v, cu_q, cu_k, max_q, max_k, *, scale=None, window_size=(-1, -1), enable_gqa=False):
        assert window_size[1] == 0, "causal attention only"
        window = {"window_size_left": window_size[0], "window_size_right": 0} if window_size[0] >= 0 else {}
        flash = torch.ops.aten._flash_attention_forward
        return flash(q, k, v, cu_q, cu_k, max_q, max_k, 0.0, True, False, scale=scale, **window)[0]

    torch.backends.cuda.enable_cudnn_sdp(False)
    if "enable_gqa" not in inspect.signature(varlen.varlen_attn).parameters:
        varlen.varlen_attn, varlen._should_use_cudnn = varlen_attn, lambda _: False


def load(arm: dict[str, Any], gpu: bool) -> tuple[Any, Any]:
    lora = {"r": 16, "lora_alpha": 16, "lora_dropout": 0, "target_modules": arm["targets"]}
    if arm["tool"] == "unsloth":
        from unsloth import FastLanguageModel

        model, tokenizer = FastLanguageModel.from_pretrained(
            arm["model"], max_seq_length=arm["max_length"], load_in_4bit=arm["four_bit"]
        )
        checkpointing = "unsloth" if arm["checkpointing"] else False
        return FastLanguageModel.get_peft_model(
            model, use_gradient_checkpointing=checkpointing, **lora
        ), tokenizer

    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    where = {"dtype": "bfloat16", "device_map": "cuda"} if gpu else {"dtype": "float32"}
    model = AutoModelForCausalLM.from_pretrained(arm["model"], **where)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    return model, AutoTokenizer.from_pretrained(arm["model"])


def run(arm: dict[str, Any]) -> None:
    import torch

    if gpu := torch.cuda.is_available():
        give_peers_flash_attention()
    model, tokenizer = load(arm, gpu)  # Unsloth must be imported before TRL
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    step_ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if gpu:
                torch.cuda.synchronize()
            step_ends.append(time.time())
            with Path("steps").open("a") as file:
                print(len(step_ends), file=file)

    method = "DPO" if arm["work"] == "dpo" else "SFT"
    config = getattr(trl, f"{method}Config")(
        output_dir="out",
        max_steps=arm["steps"],
        learning_rate=2e-4,
        warmup_steps=5,
        per_device_train_batch_size=arm["batch"],
        gradient_accumulation_steps=arm["accumulate"],
        gradient_checkpointing=arm["checkpointing"],
        optim=arm["optim"],
        max_length=arm["max_length"],
        bf16=gpu,
        use_cpu=not gpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        train_sampling_strategy="sequential",
    )
    rows = [json.loads(line) for line in Path(arm["data"]).read_text().splitlines()]
    trainer = getattr(trl, f"{method}Trainer")(
        model=model,
        processing_class=tokenizer,
        args=config,
        train_dataset=Dataset.from_list(rows),
        callbacks=[Clock()],
    )
    trainer.train()
    model.save_pretrained("adapter")
    measured = {
        "step_ends": step_ends,
        "saved": time.time(),
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if gpu else None,
    }
    Path("measured.json").write_text(json.dumps(measured))


if __name__ == "__main__":
    run(json.loads(sys.argv[1]))
