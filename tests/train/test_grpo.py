"""GRPO in the loop: against TRL's trainer, on several ranks, through a resume, and when it cannot learn."""

import ast
import os
from unittest import mock

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from nbfinetune import InputError, Run, RunError
from nbfinetune.compat import trl_loss_runs_on
from nbfinetune.data.store.rows import open_rows
from nbfinetune.inference.slots import Slots
from nbfinetune.plan.plan import Plan
from nbfinetune.runs.checkpoints import best_of, whole_checkpoints
from nbfinetune.runs.folder import RunFolder
from tests import families, tiny
from tests.train.grpo import ROWS, letters, recipe
from tests.training import HAS_DEEPSPEED, curve, notes, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]


def of_trl(completions, completion_ids, letter, log_extra, **kwargs):
    log_extra("ids", completion_ids)
    return [
        float(sum(ids) % 7) if own != "b" else 1.0 for ids, own in zip(completion_ids, letter, strict=True)
    ]


def trained_by_trl(run):
    """On the completions that the run sampled. Returns each step's log, and the adapter."""
    train, stored = run.recipe.train, open_rows(run.folder / "data/train.arrow", "grpo")
    asked = {row["question"]: stored[n]["input_ids"].tolist() for n, row in enumerate(ROWS)}
    steps = iter(own for _, own in run.rollouts.groupby("step"))

    def replay(prompts, trainer):
        own = next(steps)
        assert own["prompt"].tolist() == prompts
        completions = list(map(ast.literal_eval, own["extras/ids"]))
        return {
            "prompt_ids": [asked[text] for text in prompts],
            "completion_ids": completions,
            "logprobs": None,
        }

    model = AutoModelForCausalLM.from_pretrained(run.recipe.model, dtype=torch.float32)
    set_seed(train.seed)
    model = get_peft_model(
        model, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    settings = {key: value for key, value in train.passed_through.items() if key != "reward_workers"}
    settings |= train.model_dump(include={"max_steps", "learning_rate", "optim", "max_grad_norm"})
    settings |= {"per_device_train_batch_size": 12, "shuffle_dataset": False, "use_cpu": True, "bf16": False}
    settings |= {"report_to": "none", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    rows = Dataset.from_list([{"prompt": row["question"], "letter": row["letter"]} for row in ROWS])
    arguments, tokenizer = (
        trl.GRPOConfig(run.folder / "trl", **settings),
        AutoTokenizer.from_pretrained(run.recipe.model),
    )
    with mock.patch.dict(os.environ, TRL_EXPERIMENTAL_SILENCE="1"):
        trainer = trl.GRPOTrainer(
            model, of_trl, arguments, rows, processing_class=tokenizer, rollout_func=replay
        )
    trainer.train()
    return {
        entry["step"]: entry for entry in trainer.state.log_history if "loss" in entry
    }, get_peft_model_state_dict(model)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train__beta": 0.3, "train__temperature": 0.8},
        {"compute__processes": 2, "train__loss_type": "grpo", "train__scale_rewards": "none"},
        {"compute__processes": 2, "train__beta": 0.3},
        {
            "engine": "trl",
            "train__temperature": 1.2,
            "train__loss_type": "dr_grpo",
            "train__scale_rewards": "batch",
        },
        {"train__mask_truncated_completions": True, "train__max_completion_length": 90},
    ],
    ids=lambda settings: "-".join(key.rpartition("__")[2] for key in settings) or "defaults",
)
def test_the_loss_and_the_gradients_are_trls(ranks, policy, settings):
    if not trl_loss_runs_on("cpu"):
        pytest.skip("this TRL's own trainers need a GPU")
    # With plain SGD the adapter's change is the sum of the gradients.
    plain = {"train__optim": "sgd", "train__learning_rate": 1.0, "train__max_grad_norm": 0}
    run = ranks.train(
        recipe(policy, reward=of_trl, train__train_sampling_strategy="sequential", **plain, **settings)
    )
    log, adapter = trained_by_trl(run)
    assert run.rollouts["tokens"].nunique() > 1
    for name in ("loss", "grad_norm", "reward", "completions/mean_length", "completions/clipped_ratio"):
        assert curve(run, name) == pytest.approx(
            {step: entry[name] for step, entry in log.items()}, abs=1e-5
        ), name
    assert curve(run, "frac_reward_zero_std")[1] == pytest.approx(1 / 3)
    assert max(curve(run, "sampling/gap").values()) < 1e-5
    assert max(abs(array).max() for name, array in weights(run.output).items() if "lora_B" in name) > 1e-2
    for name, array in weights(run.output).items():
        np.testing.assert_allclose(array, adapter[name].numpy(), atol=1e-5)


def noisy(completion):
    import random

    return letters(completion) + random.random() / 10


@pytest.fixture(scope="module")
def uninterrupted():
    return {}


@pytest.mark.parametrize("strategy", [pytest.param("one", marks=pytest.mark.smoke), "ddp", "fsdp", "zero2"])
def test_any_strategy_stopped_and_resumed_has_the_rewards_of_one_uninterrupted_rank(
    ranks, policy, strategy, uninterrupted
):
    if strategy == "zero2" and not (HAS_DEEPSPEED or os.environ.get("CI")):
        pytest.skip("needs the deepspeed extra")
    # The last step of an epoch has one prompt, and so one of two ranks has none.
    shared = {
        "reward": noisy,
        "data__eval": 3,
        "train__max_steps": 4,
        "train__eval_steps": 2,
        "train__beta": 0.1,
    }
    shared |= {"train__learning_rate": 1e-3}
    if not uninterrupted:
        whole = ranks.train(recipe(policy, **shared))
        uninterrupted.update(rollouts=whole.rollouts, metrics=whole.metrics)
    spread = {} if strategy == "one" else {"compute__processes": 2, "compute__strategy": strategy}
    run = ranks.train(recipe(policy, **shared, **spread), stop_after=2)
    assert list(curve(run)) == [1, 2]
    run = ranks.resume(run)
    assert run.rollouts.equals(uninterrupted["rollouts"])
    assert run.rollouts.groupby("step").size().tolist() == [12, 12, 4, 12]
    for name in ("reward", "eval_reward", "grad_norm", "kl"):
        np.testing.assert_allclose(
            run.metrics[name], uninterrupted["metrics"][name], atol=1e-4 * bool(spread)
        )


@pytest.mark.parametrize("kind", ["lora", "qlora", "full"])
def test_the_reward_rises_and_the_best_checkpoint_has_the_highest(ranks, policy, kind):
    method = {"lora": {}, "qlora": {"load_in_4bit": True}, "full": {"lora": False}}[kind]
    run = ranks.train(
        recipe(
            policy,
            data__eval=2,
            train__max_steps=12,
            train__stall_patience=0,
            train__max_completion_length=8,
            train__per_device_train_batch_size=32,
            **method,
        )
    )
    rewards, evaluated = list(curve(run, "reward").values()), curve(run, "eval_reward")
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.05
    assert evaluated[best_of(whole_checkpoints(RunFolder(run.folder))).step] == max(
        list(evaluated.values())[1:]
    )


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_another_family_samples_what_it_trains(ranks, tmp_path, family):
    run = ranks.train(recipe(families.save(family, tmp_path / family), train__max_completion_length=8))
    assert Plan.of(RunFolder(run.folder)).engine == "fast"
    assert min(curve(run, "grad_norm").values()) > 0 and max(curve(run, "sampling/gap").values()) < 1e-4


def test_a_student_moves_towards_its_teacher_which_can_be_an_earlier_run(ranks, policy, tmp_path):
    rows = [{"prompt": row["question"], "completion": "aaaaaaaaaaaa"} for row in ROWS]
    teacher = ranks.start(policy, "unused", data__source=rows, train__max_steps=10)
    run = ranks.train(
        recipe(
            policy,
            reward=None,
            teacher=teacher,
            data__eval=3,
            train__max_steps=10,
            train__max_completion_length=8,
        )
    )
    kl = curve(run, "teacher_kl")
    assert curve(run) == pytest.approx(kl, abs=1e-4) and "reward" not in run.metrics
    assert kl[9] + kl[10] < 0.8 * (kl[1] + kl[2]) and list(curve(run, "eval_loss")) == [0, 3, 6, 9, 10]

    other = AutoTokenizer.from_pretrained(tiny.save_model(tmp_path / "other"))
    path = tmp_path / "other/tokenizer.json"
    path.write_text(path.read_text().replace(other.pad_token, "<|gap|>"))
    with pytest.raises(InputError, match=r"teacher: .* has another tokenizer"):
        ranks.prepare(recipe(policy, teacher=tmp_path / "other"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": lambda completion: 0}, r"same reward \(all got 0\).*partial credit"),
        ({"reward": lambda completion: None}, "No completion of the last 2 steps got a reward"),
        (
            {"train__max_completion_length": 1, "train__per_device_train_batch_size": 4},
            "was cut off.*max_completion_length",
        ),
    ],
    ids=["alike", "unscored", "cut off"],
)
def test_a_run_with_nothing_to_learn_from_fails_early_and_says_why(ranks, policy, settings, message):
    with pytest.raises(RunError, match=message):
        ranks.train(recipe(policy, train__max_steps=9, train__stall_patience=2, **settings))
    assert Run("run").rollouts["step"].max() == max(curve(Run("run"))) == 2


def test_a_run_that_stops_learning_later_finishes_early_and_a_constant_reward_is_named(ranks, policy):
    def at_first(completion, trainer_state):
        return letters(completion) if trainer_state.global_step < 4 else 1

    def constant(completion):
        return 1

    run = ranks.train(
        recipe(policy, reward={at_first: 2, constant: 0.5}, train__max_steps=9, train__stall_patience=2)
    )
    assert run.status == "finished" and run.output and max(curve(run)) == 6
    assert "Ended early" in notes(run) and "constant has not differed" in notes(run)
    assert "at_first has not" not in notes(run)
    rollouts = run.rollouts
    assert rollouts["reward"].tolist() == pytest.approx((2 * rollouts["rewards/at_first"] + 0.5).tolist())
    assert curve(run, "rewards/constant/mean")[1] == 1


def test_a_reward_that_raises_on_one_rank_keeps_what_was_learned(ranks, policy):
    def breaks(completion, letter, trainer_state):
        return letters(completion) + 1 / (trainer_state.global_step < 2 or letter != "h")

    failing = recipe(policy, reward=breaks, compute__processes=2, train__train_sampling_strategy="sequential")
    with pytest.raises(AssertionError, match=r"(?s)ZeroDivisionError.*Write hhh.*Step 2 is saved"):
        ranks.train(failing)
    assert [each.step for each in whole_checkpoints(RunFolder(Run("run").folder))] == [2]
    assert weights(Run("run").output)


def test_a_sampler_that_runs_another_model_is_found_out(ranks, policy, monkeypatch):
    step = Slots.step
    monkeypatch.setattr(Slots, "step", lambda self: 3 * step(self).roll(1, -1))
    with pytest.raises(RunError, match="Sampling and training disagree"):
        ranks.train(recipe(policy))
