"""Runs on CPU ranks, against a training loop written out in plain torch."""

import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, get_scheduler, set_seed

from nbfinetune import InputError, RunError
from nbfinetune.data.store.rows import Rows
from nbfinetune.plan.plan import Plan
from nbfinetune.plan.schedule import Schedule, epoch_units
from nbfinetune.runs.checkpoints import whole_checkpoints
from nbfinetune.runs.folder import RunFolder
from tests import tiny
from tests.fast.reference import stock_gradients
from tests.training import curve, notes, start, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]


def all_rows(path):
    rows = Rows(path)
    return [{key: ids.astype("int64") for key, ids in rows[index].items()} for index in range(len(rows))]


def plain_training(run, global_batch):
    """The loss and gradient norm of each step, the final eval loss, and the model."""
    recipe = run.recipe
    train, model = recipe.train, AutoModelForCausalLM.from_pretrained(recipe.model)
    set_seed(train.seed)
    if recipe.lora:
        targets = {"target_modules": "all-linear"}
        if model.config.model_type == "mixtral":  # PEFT's all-linear would take the routers too
            targets = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
            targets["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=16, **targets))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, train.learning_rate, weight_decay=0)
    scheduler = get_scheduler("linear", optimizer, train.warmup_steps, train.max_steps)
    rows = all_rows(run.folder / "data" / "train.arrow")
    units = epoch_units(
        Rows(run.folder / "data" / "train.arrow").lengths, train.packing, train.max_length or 1024
    )
    schedule, losses, norms = Schedule(units, global_batch, train.seed), {}, {}
    for step in range(train.max_steps):
        losses[step + 1] = stock_gradients(model, [rows[index] for index in schedule.rows(step)])[0]
        norms[step + 1] = float(torch.nn.utils.clip_grad_norm_(parameters, 1.0))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return losses, norms, stock_gradients(model, all_rows(run.folder / "data" / "eval.arrow"))[0], model


def assert_trained_as_plain_torch_does(run, global_batch):
    losses, norms, eval_loss, model = plain_training(run, global_batch)
    assert curve(run) == pytest.approx(losses, abs=1e-4)
    assert curve(run, "grad_norm") == pytest.approx(norms, rel=1e-3)
    assert curve(run, "eval_loss")[len(losses)] == pytest.approx(eval_loss, abs=1e-4)
    ids = torch.arange(3, 40)[None]
    torch.testing.assert_close(load(run)(ids).logits, model(ids).logits, atol=2e-3, rtol=0)


def load(run):
    """As a user would: the output names its own base model."""
    if not run.recipe.lora:
        return AutoModelForCausalLM.from_pretrained(run.output)
    base = LoraConfig.from_pretrained(run.output).base_model_name_or_path
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.output)


@pytest.mark.parametrize(
    ("engine", "processes"),
    [
        ("fast", 1),
        ("trl", 1),
        pytest.param("fast", 2, marks=pytest.mark.smoke),
        pytest.param("trl", 2, marks=pytest.mark.smoke),
    ],
)
def test_any_engine_on_any_number_of_ranks_trains_as_plain_torch_does(
    ranks, tiny_model, chats, engine, processes
):
    # 17 rows of uneven length in steps of 8: an epoch's last step has one row, and so one rank has none.
    settings = {"data__eval": 5, "train__max_steps": 7, "train__gradient_accumulation_steps": 4 // processes}
    run = ranks.start(tiny_model, chats, engine=engine, compute__processes=processes, **settings)
    assert_trained_as_plain_torch_does(run, global_batch=8)
    assert f"Engine: {engine}" in notes(run)
    assert ("All 2 ranks ended with the same weights" in notes(run)) == (processes == 2)
    assert curve(run, "epoch")[3] == 1


@pytest.mark.parametrize("engine", ["fast", "trl"])
def test_a_packed_full_fine_tune_gives_each_row_the_loss_that_it_has_alone(ranks, tiny_model, chats, engine):
    settings = {"lora": False, "train__packing": True, "train__max_length": 300, "train__learning_rate": 1e-3}
    settings |= {"data__eval": 5, "train__per_device_train_batch_size": 1, "train__warmup_steps": 2}
    run = ranks.start(
        tiny_model, chats, engine=engine, compute__processes=2, train__gradient_checkpointing=True, **settings
    )
    assert_trained_as_plain_torch_does(run, global_batch=2)
    assert max(curve(run, "tokens").values()) > 500


def test_early_stopping_keeps_the_best_checkpoint_and_reports_to_tensorboard(
    ranks, tmp_path, tiny_model, chats
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    # The model learns to count, and is evaluated on other answers, so its eval loss soon rises.
    other = tmp_path / "other.jsonl"
    other.write_text(
        '{"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "QZXWKVJ"}]}'
    )
    settings = {
        "train__eval_steps": 1,
        "train__early_stopping_patience": 3,
        "train__load_best_model_at_end": True,
    }
    settings |= {"train__max_steps": 200, "train__save_total_limit": 1, "train__report_to": "tensorboard"}
    run = ranks.start(tiny_model, chats, data__eval=str(other), **settings)
    losses = {step: loss for step, loss in curve(run, "eval_loss").items() if step}
    best = min(losses, key=losses.get)
    assert run.status == "finished"
    assert max(losses) == best + 3
    kept = whole_checkpoints(RunFolder(run.folder))
    assert [checkpoint.step for checkpoint in kept] == [best, best + 3]
    assert stock_gradients(load(run).requires_grad_(), all_rows(run.folder / "data" / "eval.arrow"))[
        0
    ] == pytest.approx(losses[best], abs=1e-4)
    board = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("train/loss")
    assert {point.step: point.value for point in board} == pytest.approx(curve(run))


def test_a_run_goes_on_from_an_earlier_runs_adapter_with_new_data(tmp_path, tiny_model, chats):
    held_out = str(tiny.write_chats(tmp_path / "held-out.jsonl", 4, seed=2))
    first = start(tiny_model, chats, "first", data__eval=held_out, lora={"r": 4, "use_rslora": True})
    # Started while the first still trains, as in a notebook's "Run all".
    second = start("first", tiny.write_chats(tmp_path / "new.jsonl", seed=1), data__eval=held_out).wait()
    assert curve(second, "eval_loss")[0] == pytest.approx(curve(first, "eval_loss")[6], abs=1e-5)
    assert curve(second, "eval_loss")[6] < curve(second, "eval_loss")[0]
    assert load(second).peft_config["default"].r == 4
    with pytest.raises(InputError, match=r"lora\.r is 8, but the adapter to go on from has 4"):
        start(first, chats, lora__r=8).wait()


def test_qlora_from_a_loftq_start_begins_nearer_the_16_bit_model_and_learns(ranks, tmp_path, chats, capsys):
    model = tiny.save_model(tmp_path / "model", intermediate_size=128)
    settings = {
        "lora": {"r": 32, "lora_alpha": 64, "init_lora_weights": "loftq"},
        "train__optim": "adamw_8bit",
    }
    run = ranks.start(model, chats, load_in_4bit=True, data__eval=5, train__learning_rate=2e-3, **settings)
    assert curve(run, "eval_loss")[6] < curve(run, "eval_loss")[0] - 0.3
    ids = torch.arange(3, 40)[None]
    exact, rounded = (AutoModelForCausalLM.from_pretrained(folder) for folder in (model, run.folder / "base"))
    rounding = (rounded(ids).logits - exact(ids).logits).norm()
    at_the_start = PeftModel.from_pretrained(rounded, run.folder / "first-adapter")
    assert (at_the_start(ids).logits - exact(ids).logits).norm() < rounding / 2
    merged = AutoModelForCausalLM.from_pretrained(run.merge())
    merged_loss = stock_gradients(merged, all_rows(run.folder / "data" / "eval.arrow"))[0]
    assert merged_loss == pytest.approx(curve(run, "eval_loss")[6], abs=0.02)
    drift = re.search(
        r"Drift on 5 held-out rows: the loss goes from (\S+) to (\S+),", capsys.readouterr().err
    )
    assert [float(drift[1]), float(drift[2])] == pytest.approx(
        [curve(run, "eval_loss")[6], merged_loss], abs=2e-4
    )
    assert drift[0] in (run.merge() / "README.md").read_text()
    with pytest.raises(InputError, match="base weights that only this run has"):
        run.register("adapter", adapter=True)


def test_a_model_that_fast_does_not_know_trains_under_trl_and_says_so(ranks, tmp_path, chats):
    model = tiny.save_model(tmp_path / "model", "phi")  # its head has a bias
    run = ranks.start(model, chats, engine="fast", data__eval=5, train__adam_beta2=0.95)
    assert "Engine: trl, because `fast` is out (on unpadded rows its outputs differ" in notes(run)
    assert curve(run, "eval_loss")[6] < curve(run, "eval_loss")[0]
    assert any("fc1" in name for name in weights(run.output))


def test_a_short_row_keeps_its_longrope_factors_when_it_is_batched_with_a_long_one(ranks, tmp_path, chats):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = tiny.save_model(
        tmp_path / "model", "phi3", original_max_position_embeddings=80, rope_parameters=rope
    )
    run = ranks.start(model, chats, engine="trl", data__eval=5, train__per_device_train_batch_size=4)
    assert_trained_as_plain_torch_does(run, global_batch=4)


def test_noise_on_the_embeddings_and_a_continued_adapter_on_the_head_are_trained(
    ranks, tmp_path, tiny_model, chats
):
    config = LoraConfig(target_modules=["q_proj", "lm_head"])
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config).save_pretrained(
        tmp_path / "head"
    )
    on_the_head = ranks.start(tmp_path / "head", chats, data__eval=5, compute__processes=2)
    held_out = all_rows(on_the_head.folder / "data" / "eval.arrow")
    plain_loss = stock_gradients(AutoModelForCausalLM.from_pretrained(on_the_head.merge()), held_out)[0]
    assert curve(on_the_head, "eval_loss")[6] == pytest.approx(plain_loss, abs=1e-4)
    assert weights(on_the_head.output)["base_model.model.lm_head.lora_B.weight"].any()
    settings = {"data__eval": 5, "train__per_device_train_batch_size": 4, "train__neftune_noise_alpha": 50}
    noisy = ranks.start(tiny_model, chats, **settings)
    assert abs(curve(noisy)[1] - curve(on_the_head)[1]) > 1e-3  # without it both start as the base model


def test_an_untrained_stop_token_decides_the_engine_before_the_forecast(ranks, tmp_path, chats):
    model = tiny.build_model()
    model.lm_head.weight.data[2] = 0
    model.save_pretrained(tiny.save_model(tmp_path / "model"))
    runs = [
        ranks.start(tmp_path / "model", chats, engine=engine, train__max_steps=1)
        for engine in ("fast", "trl")
    ]
    asked_fast, trl = (Plan.of(RunFolder(run.folder)) for run in runs)
    assert (asked_fast.engine, asked_fast.trained_token_ids) == ("trl", [2])
    assert asked_fast.memory_gib["peak"] == trl.memory_gib["peak"]
    assert "stop or special token is untrained" in asked_fast.reasons["engine"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora__target_modules": ["q_proj", "v_prj"]}, "'v_prj' matches no layer of .*Did you mean v_proj"),
        ({"train__adam_beta2": "high"}, "train.adam_beta2: must be a valid number"),
    ],
)
def test_a_fault_that_only_torch_can_find_ends_the_run_before_the_model_loads(
    tiny_model, chats, settings, message
):
    run = start(tiny_model, chats, **settings)
    with pytest.raises(InputError, match=message):
        run.wait()
    assert not (run.folder / "attempts" / "1" / "events.jsonl").exists()


def test_a_loss_that_turns_nan_ends_the_run_and_is_never_saved(tiny_model, chats):
    settings = {
        "train__optim": "sgd",
        "train__learning_rate": 1e30,
        "train__warmup_steps": 1,
        "train__save_steps": 1,
    }
    run = start(tiny_model, chats, **settings)
    with pytest.raises(
        RunError, match=r"At step \d the (loss|gradient) became (NaN|infinite).*learning_rate"
    ):
        run.wait()
    kept = whole_checkpoints(RunFolder(run.folder))
    assert kept
    assert all(torch.from_numpy(array).isfinite().all() for array in weights(kept[-1].path).values())
