"""Which of the installed Transformers' causal language models `fast` trains, and why not the others.

python benchmarks/architectures.py [MODEL_TYPE ...]

Each gets the check that a run makes before it chooses its engine, on the model's default config. One that
passes is then compared on other, longer rows. The exit status is 1 if it differs there. The run is one with
LoRA, on a GPU, though the check itself needs none.
"""

import sys
import time

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from nbfinetune.model.served import published_class
from nbfinetune.prepare.packing_check import against_packing

MISSED = "the check missed a difference"


def obstacle(model_type: str) -> str | None:
    try:
        kind = published_class(config := transformers.AutoConfig.for_model(model_type))
    except Exception as error:
        return f"it has no usable default config ({type(error).__name__})"
    if why := against_packing(kind, config, on_gpu=True):
        return why
    return (why := against_packing(kind, config, (2, 150, 67, 17), on_gpu=True)) and f"{MISSED}: {why}"


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    found = {}
    for name in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        began, found[name] = time.perf_counter(), obstacle(name)
        print(f"{name:28} {time.perf_counter() - began:4.1f} s  {found[name] or 'matches'}", flush=True)
    matching = list(found.values()).count(None)
    missed = sum(MISSED in why for why in found.values() if why)
    print(f"{matching} match, {len(found) - matching - missed} fall back, and {missed} differ in silence.")
    sys.exit(bool(missed))
