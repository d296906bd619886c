"""Images on a CPU: what SmolVLM-256M learns, and what preparing many images costs.

python benchmarks/images.py learn
python benchmarks/images.py prepare 50000
"""

import argparse
import csv
import random
import resource
import tempfile
import time
from pathlib import Path

import nbfinetune
from nbfinetune.examples import parcels

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PIXELS = 512 * 512


def learn() -> None:
    """The recipe of lesson 7."""
    began, held_out = time.monotonic(), parcels.rows(24, first_seed=1000)
    recipe = {
        "model": MODEL,
        "data": {"source": parcels.rows(96), "eval": held_out, "max_pixels": PIXELS},
        "train": {"max_steps": 36, "per_device_train_batch_size": 8, "learning_rate": 1e-3, "eval_steps": 12},
        "compute": {"gpus": 0},
    }
    run = nbfinetune.finetune(recipe).wait()
    print(f"Trained in {time.monotonic() - began:.0f} s.")
    print(run.evaluate(max_new_tokens=8))
    print(f"Evaluated after {time.monotonic() - began:.0f} s.")
    images = random.Random(0).sample([row["image"] for row in held_out], len(held_out))
    shuffled = [row | {"image": image} for row, image in zip(held_out, images, strict=True)]
    print("With the images shuffled:", run.evaluate(data=shuffled, max_new_tokens=8))
    answers = run.chat([parcels.QUESTION] * 4, images=images[:4], max_new_tokens=8)
    with run.serve() as server:
        served = [server.chat(parcels.QUESTION, images=image, max_tokens=8) for image in images[:4]]
    print("run.chat:", [answer.tuned for answer in answers], "served:", served)


def prepare(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "metadata.csv").open("w", newline="") as file:
            (table := csv.writer(file)).writerow(["file_name", "question", "answer"])
            for seed in range(count):
                (row,) = parcels.rows(1, seed)
                row["image"].save(Path(folder, f"{seed}.png"))
                table.writerow([f"{seed}.png", row["question"], row["answer"]])
        began = time.monotonic()
        found = nbfinetune.preview({"model": MODEL, "data": {"source": folder, "max_pixels": PIXELS}})
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
        print(f"{found.images:,} images in {time.monotonic() - began:.0f} s, with at most {peak:,} MiB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["learn", "prepare"])
    parser.add_argument("count", type=int, nargs="?", default=50_000)
    arguments = parser.parse_args()
    learn() if arguments.what == "learn" else prepare(arguments.count)
