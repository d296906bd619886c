"""Models and data small enough to train in a second."""

import json
import random
import shutil

from nbfinetune.model.toy import VOCABULARY, build_model, save_model

__all__ = ["VOCABULARY", "build_model", "put_in_hub_cache", "save_model", "write_chats"]


def put_in_hub_cache(model, name, cache):
    """As if this folder had been downloaded under that name."""
    cached, commit = cache / f"models--{name.replace('/', '--')}", "a" * 40
    shutil.copytree(model, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)


def write_chats(path, count=22, seed=0):
    draw = random.Random(seed)
    with path.open("w") as file:
        for _ in range(count):
            messages = []
            for _ in range(draw.randint(1, 2)):
                end = draw.randint(1, 14)
                messages.append({"role": "user", "content": f"Count to {end}, {draw.randint(0, 999)}."})
                messages.append({"role": "assistant", "content": " ".join(map(str, range(1, end + 1)))})
            print(json.dumps({"messages": messages}), file=file)
    return path
