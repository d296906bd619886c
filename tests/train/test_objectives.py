"""Every objective, engine and strategy, stopped and resumed, against TRL's or Transformers' trainer."""

import os
import random

import pytest

from nbfinetune.compat import trl_loss_runs_on
from nbfinetune.plan.plan import Plan
from nbfinetune.runs.folder import RunFolder
from tests.train.references import reference_log
from tests.train.test_learning import labelled_rows
from tests.training import HAS_DEEPSPEED, curve, recipe

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]
ROWS = 19  # in steps of 8, so that in an epoch's last step the ranks have unequal work
draw = random.Random(0)


def word(letters):
    return "".join(draw.choices(letters, k=draw.randint(3, 60)))


PAIRS = [{"prompt": f"Word {n}?", "chosen": word("abcdef"), "rejected": word("ABCDEF")} for n in range(ROWS)]
RATED = [
    {"prompt": f"Word {n}?", "completion": word("abcdef" if n % 3 else "ABCDEF"), "label": bool(n % 3)}
    for n in range(ROWS)
]
OBJECTIVES = {
    "chat": ([{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS], {}),
    "text": ([{"text": word("abc def") * 3} for _ in range(ROWS)], {}),
    "classify": (labelled_rows(ROWS), {}),
    "dpo": (PAIRS, {"train__beta": 0.3}),
    "simpo": (PAIRS, {"train__loss_type": "simpo", "train__beta": 2.5, "train__simpo_gamma": 0.7}),
    "orpo": (PAIRS, {"train__loss_type": "orpo", "train__beta": 0.3}),
    "kto": (RATED, {"task": "kto", "train__beta": 0.2, "train__undesirable_weight": 1.7}),
}
THEIR_NAMES = {"reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies", "kl": "kl"}
references = {}


def check(ranks, model, objective, engine, strategy, lora=True):
    if strategy.startswith("zero") and not (HAS_DEEPSPEED or os.environ.get("CI")):
        pytest.skip("needs the deepspeed extra")
    if not trl_loss_runs_on("cpu"):
        pytest.skip("this TRL's own trainers need a GPU")
    rows, settings = OBJECTIVES[objective]
    processes = 1 if strategy == "one" else 2
    settings = settings | {"engine": engine, "lora": lora, "data__source": rows, "train__max_steps": 5}
    settings |= {"compute__processes": processes, "compute__strategy": strategy.replace("one", "ddp")}
    settings |= {"train__gradient_accumulation_steps": 4 // processes}
    settings |= {
        "train__learning_rate": 1e-3 if lora else 1e-4,
        "train__train_sampling_strategy": "sequential",
    }
    run = ranks.train(recipe(model, "unused", **settings), stop_after=2)
    assert list(curve(run)) == [1, 2]
    run = ranks.resume(run)
    plan = Plan.of(RunFolder(run.folder))
    assert (plan.engine, plan.strategy, plan.world_size) == (engine, settings["compute__strategy"], processes)
    if (objective, lora) not in references:
        references[objective, lora] = reference_log(run)
    log = references[objective, lora]
    assert curve(run) == pytest.approx({step: entry["loss"] for step, entry in log.items()}, abs=1e-4)
    norms = {step: entry["grad_norm"] for step, entry in log.items()}
    assert curve(run, "grad_norm") == pytest.approx(norms, rel=1e-3)
    for ours, theirs in THEIR_NAMES.items():
        if theirs in log[2]:  # at step 1 all margins are rounding errors
            expected = {step: entry[theirs] for step, entry in log.items() if step > 1}
            assert {step: curve(run, ours)[step] for step in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("strategy", ["one", "ddp", "fsdp", "zero2"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_fast_has_the_losses_of_the_librarys_own_trainer(ranks, tiny_model, objective, strategy):
    check(ranks, tiny_model, objective, "fast", strategy)


@pytest.mark.parametrize(
    ("objective", "strategy"),
    [
        *((name, "ddp") for name in OBJECTIVES if name != "text"),
        *((name, "fsdp") for name in ("chat", "classify", "dpo")),
        ("kto", "zero2"),
    ],
)
def test_so_has_the_trl_engine(ranks, tiny_model, objective, strategy):
    check(ranks, tiny_model, objective, "trl", strategy)


@pytest.mark.parametrize(
    ("objective", "strategy"),
    [("classify", "fsdp"), *(("dpo", name) for name in ("ddp", "fsdp", "zero2", "zero3"))],
)
def test_so_has_a_full_fine_tune(ranks, tiny_model, objective, strategy):
    check(ranks, tiny_model, objective, "fast", strategy, lora=False)
