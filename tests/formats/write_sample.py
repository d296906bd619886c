"""python -m tests.formats.write_sample: stores what today's code writes, when the format's number goes up.

A sample that is stored is never written again: it stands for what users have on their disks.
"""

import json
import os
import shutil
from pathlib import Path

import nbfinetune
from nbfinetune.runs.files import read_json, write_json
from nbfinetune.runs.folder import FORMAT_VERSION
from tests import tiny
from tests.training import curve, start, wait_for_step

MADE_IN = Path("/tmp/nbfinetune-sample")
_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def main():
    sample = Path(__file__).with_name(str(FORMAT_VERSION))
    assert not sample.exists(), f"{sample} is stored already"
    os.environ |= {"NBFINETUNE_HOME": str(MADE_IN), "NBFINETUNE_TRACKING": "off"}
    (MADE_IN / "profiles").mkdir(parents=True)
    (MADE_IN / "profiles/small.yaml").write_text("gpus: 0\nenv: {OMP_NUM_THREADS: 1}\n")
    model, chats = tiny.save_model(MADE_IN / "model", **_SIZES), tiny.write_chats(MADE_IN / "chats.jsonl", 8)
    settings = {"lora__r": 2, "data__eval": 2, "train__max_steps": 100, "compute__profile": "small"}
    settings |= {"train__learning_rate": 1e-3, "train__eval_steps": 100, "train__save_total_limit": 1}
    run = start(model, chats, "stopped", **settings)
    wait_for_step(run, 1)
    run.stop()
    assert run.status == "stopped"
    work = eval("lambda: __import__('nbfinetune').log(1, loss=2.5) or {'answer': 42}", {})
    nbfinetune.distributed(gpus=0, name="function")(work).distributed()

    # Logs, stacks and the rest name the machine that wrote them.
    shutil.copytree(
        MADE_IN, sample, ignore=shutil.ignore_patterns("cache", "*.log", "*.stack", "*.sh", "README.md")
    )
    for path in sample.glob("runs/*/attempts/*/claim.json"):
        write_json(path, read_json(path) | {"host": "sample"})
    function = sample / "runs/function/function.json"
    write_json(function, read_json(function) | {"folder": "", "path": []})
    expected = {"stopped_at": max(curve(run)), "losses": list(curve(run.resume().wait()).values())}
    (sample / "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree(MADE_IN)


if __name__ == "__main__":
    main()
