"""python -m tests.formats.write_kinds FILE: stores a stopped run of each kind, with the curves it goes on to.

A file that is stored is never written again: it stands for what users have on their disks.
"""

import json
import os
import random
import shutil
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nbfinetune.runs.files import read_json, write_json
from tests import tiny
from tests.train.test_learning import labelled_rows, save_encoder
from tests.training import curve, start

MADE_IN = Path("/tmp/nbfinetune-sample")
COLUMNS = ("loss", "grad_norm", "learning_rate", "epoch", "eval_loss", "accuracy", "reward_margin")
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
_ALL = {"data__eval": 5, "train__max_steps": 7, "train__learning_rate": 1e-3, "train__save_total_limit": 1}
_ALL |= {"train__gradient_accumulation_steps": 2, "train__eval_steps": 2, "lora": {"r": 2}}
_TWO, _FULL = {"compute__processes": 2}, {"lora": False}
_DROPOUT = {"lora": {"r": 2, "lora_dropout": 0.1}}
_TUNED = {"train__weight_decay": 0.1, "train__warmup_steps": 2, "train__lr_scheduler_type": "cosine"}
KINDS = {
    "chat-fast-dropout": ("llama", "chats", _DROPOUT | _TUNED),
    "chat-fast-qlora": ("llama", "chats", {"load_in_4bit": True, "train__optim": "adamw_8bit"}),
    "text-fast-full-ddp": ("llama", "texts", _TWO | _FULL | _TUNED),
    "chat-trl-dropout-ddp": ("llama", "chats", _TWO | _DROPOUT | {"engine": "trl"}),
    "text-trl-packed-experts": (
        "mixtral",
        "texts",
        _FULL | {"train__packing": True, "train__max_length": 64},
    ),
    "chat-trl-keys": (
        "llama",
        "chats",
        {"train__neftune_noise_alpha": 5, "train__adam_beta2": 0.9, "train__logging_steps": 2},
    ),
    "classify-decoder-ddp": ("llama", "labels", _TWO),
    "classify-encoder-full": ("bert", "labels", _FULL),
    "dpo-ddp": ("llama", "pairs", _TWO | {"train__beta": 0.3}),
    "ipo-full": ("llama", "pairs", _FULL | {"train__loss_type": "ipo", "train__learning_rate": 1e-4}),
    "chat-fsdp": ("llama", "chats", _TWO | {"compute__strategy": "fsdp"}),
    "chat-fsdp-full": ("llama", "chats", _TWO | _FULL | _TUNED | {"compute__strategy": "fsdp"}),
    "chat-zero2-full": ("llama", "chats", _TWO | _FULL | _TUNED | {"compute__strategy": "zero2"}),
    "chat-zero3": ("llama", "chats", _TWO | {"compute__strategy": "zero3"}),
}
_STOP_AT_STEP_3 = """
import itertools, pathlib, sys
if sys.orig_argv[-1] == "1" and sys.orig_argv[-3].endswith(".rank") and "/unint" not in sys.orig_argv[-2]:
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from nbfinetune.runs.folder import RunFolder
    from nbfinetune.runs.status import request_stop
    steps, attempt = itertools.count(1), RunFolder(pathlib.Path(sys.orig_argv[-2])).attempt(1)
    register_optimizer_step_post_hook(lambda *_: next(steps) == 3 and request_stop(attempt))
"""


def write_inputs():
    tiny.save_model(MADE_IN / "llama", **_SIZES)
    tiny.save_model(MADE_IN / "mixtral", "mixtral", **_SIZES, num_local_experts=2, num_hidden_layers=1)
    save_encoder(MADE_IN / "bert")
    tiny.write_chats(MADE_IN / "chats.jsonl")
    draw = random.Random(0)

    def word(letters):
        return "".join(draw.choices(letters, k=draw.randint(3, 30)))

    rows = {
        "texts": [{"text": word("abc def")} for _ in range(22)],
        "labels": labelled_rows(22),
        "pairs": [
            {"prompt": f"{n}?", "chosen": word("abcdef"), "rejected": word("ABCDEF")} for n in range(22)
        ],
    }
    for name, content in rows.items():
        (MADE_IN / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))


def store(name):
    model, data, settings = KINDS[name]
    run = start(MADE_IN / model, MADE_IN / f"{data}.jsonl", name, **_ALL | settings).wait()
    assert run.status == "stopped"
    # Logs, stacks and the rest name the machine that wrote them.
    unwanted = shutil.ignore_patterns(
        "*.log", "*.stack", "*.sh", "README.md", "reserve", "output", "zero_to_*.py"
    )
    copy = shutil.copytree(run.folder, MADE_IN / "runs" / name, ignore=unwanted)
    write_json(claim := copy / "attempts/1/claim.json", read_json(claim) | {"host": "sample"})
    *older, latest = sorted((copy / "checkpoints").glob("checkpoint-*"))
    for path in older:
        shutil.rmtree(path)
    # DeepSpeed puts scripts of its own into each checkpoint.
    marker = read_json(latest / "complete.json")
    files = {name: size for name, size in marker["files"].items() if (latest / name).exists()}
    write_json(latest / "complete.json", marker | {"files": files})
    run.resume().wait()
    if model == "mixtral":  # a resume under Transformers' Trainer lost what the experts had learned
        run = start(MADE_IN / model, MADE_IN / f"{data}.jsonl", "uninterrupted", **_ALL | settings).wait()
    return {column: curve(run, column) for column in COLUMNS if column in run.metrics}


def main(target):
    assert not target.exists(), f"{target} is stored already"
    (home := MADE_IN / "home").mkdir(parents=True)
    (home / "sitecustomize.py").write_text(_STOP_AT_STEP_3)
    os.environ |= {"NBFINETUNE_HOME": str(home), "NBFINETUNE_TRACKING": "off", "PYTHONPATH": str(home)}
    write_inputs()
    with ThreadPoolExecutor(2) as pool:
        write_json(MADE_IN / "curves.json", dict(zip(KINDS, pool.map(store, KINDS), strict=True)))
    shutil.rmtree(home)
    with tarfile.open(target, "w:xz") as archive:
        archive.add(
            MADE_IN, ".", filter=lambda each: each.replace(uid=0, gid=0, uname="", gname="", deep=False)
        )
    shutil.rmtree(MADE_IN)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
