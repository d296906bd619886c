"""Trains with Unsloth or plain TRL, as their own examples do, and writes what it measured.

python benchmarks/peer.py SETTINGS_AS_JSON
"""

import inspect
import json
import sys
import time
from importlib import import_module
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
    sees = arm["work"] == "images"
    if arm["tool"] == "unsloth":
        from unsloth import FastLanguageModel, FastVisionModel

        loader = FastVisionModel if sees else FastLanguageModel
        model, tokenizer = loader.from_pretrained(
            arm["model"], max_seq_length=arm["max_length"], load_in_4bit=arm["four_bit"]
        )
        lora |= {"use_gradient_checkpointing": "unsloth" if arm["checkpointing"] else False}
        return loader.get_peft_model(
            model, **lora, **{"finetune_vision_layers": False} if sees else {}
        ), tokenizer

    import peft
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

    where = {"dtype": "bfloat16", "device_map": "cuda"} if gpu else {"dtype": "float32"}
    model = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
        arm["model"], **where
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    return model, AutoProcessor.from_pretrained(arm["model"])


def particular_to(arm: dict[str, Any], model: Any, processor: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config's and the trainer's arguments that depend on the kind of work."""
    if arm["work"] == "grpo":
        return arm["train"], {"reward_funcs": getattr(import_module("grpo_step"), arm["reward"])}
    settings = {"max_length": arm["max_length"], "warmup_steps": 5, "train_sampling_strategy": "sequential"}
    if arm["work"] != "images" or arm["tool"] != "unsloth":
        return settings, {}
    from unsloth.trainer import UnslothVisionDataCollator

    parts = {"instruction_part": "<user>", "response_part": "<assistant>"}
    collator = UnslothVisionDataCollator(
        model, processor, resize="max", train_on_responses_only=True, **parts
    )
    settings |= {"remove_unused_columns": False, "dataset_kwargs": {"skip_prepare_dataset": True}}
    return settings | {"dataloader_num_workers": 4}, {"data_collator": collator}


def run(arm: dict[str, Any]) -> None:
    import torch

    if gpu := torch.cuda.is_available():
        give_peers_flash_attention()
    model, tokenizer = load(arm, gpu)  # Unsloth must be imported before TRL
    import trl
    from datasets import Dataset, Image, List
    from transformers import TrainerCallback

    step_ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if gpu:
                torch.cuda.synchronize()
            step_ends.append(time.time())
            with Path("steps").open("a") as file:
                print(len(step_ends), file=file)

    method = arm["work"].upper() if arm["work"] in ("dpo", "grpo") else "SFT"
    own_settings, own_arguments = particular_to(arm, model, tokenizer)
    settings = {
        "max_steps": arm["steps"],
        "learning_rate": 2e-4,
        "per_device_train_batch_size": arm["batch"],
        "gradient_accumulation_steps": arm["accumulate"],
        "gradient_checkpointing": arm["checkpointing"],
        "optim": arm["optim"],
        "bf16": gpu,
        "use_cpu": not gpu,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    rows = [json.loads(line) for line in Path(arm["data"]).read_text().splitlines()]
    data = Dataset.from_list(rows)
    if arm["work"] == "images":
        data = data.cast_column("images", List(Image()))
    trainer = getattr(trl, f"{method}Trainer")(
        model=model,
        processing_class=tokenizer,
        args=getattr(trl, f"{method}Config")(output_dir="out", **settings | own_settings),
        train_dataset=data,
        callbacks=[Clock()],
        **own_arguments,
    )
    trainer.train()
    model.save_pretrained("adapter")
    measured = {
        "step_ends": step_ends,
        "saved": time.time(),
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "log": trainer.state.log_history,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if gpu else None,
    }
    Path("measured.json").write_text(json.dumps(measured))


if __name__ == "__main__":
    run(json.loads(sys.argv[1]))
