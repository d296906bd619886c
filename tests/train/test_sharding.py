"""FSDP2 and ZeRO on real CPU ranks, against the plain torch loop that DDP is held to."""

import json
import os
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from nbfinetune import InputError
from tests import tiny
from tests.train.test_training import assert_trained_as_plain_torch_does, load
from tests.training import HAS_DEEPSPEED, curve, notes, recipe, start, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]
needs_deepspeed = pytest.mark.skipif(
    not (HAS_DEEPSPEED or os.environ.get("CI")), reason="needs the deepspeed extra"
)
# 17 rows in steps of 8: a rank makes two passes a step, but has no row in an epoch's last step.
TWO_RANKS = {"compute__processes": 2, "data__eval": 5, "train__gradient_accumulation_steps": 2}


def stopped_early(ranks, model, chats, **settings):
    run = ranks.train(recipe(model, chats, **TWO_RANKS, **settings), stop_after=2)
    assert (run.status, max(curve(run))) == ("stopped", 2)
    return run


def held(run):
    """For each attempt, the largest share of the weights, and of the optimizer's state, on any rank."""
    found = re.findall(r"holds up to (\d+)% of the weights and (\d+)% of the optimizer", notes(run))
    return [(int(of_weights), int(of_state)) for of_weights, of_state in found]


def assert_merges(run):
    """From the last checkpoint's shards, which must give the model that the ranks gathered."""
    ids = torch.arange(3, 40)[None]
    merged = AutoModelForCausalLM.from_pretrained(run.merge(checkpoint="last"))
    torch.testing.assert_close(merged(ids).logits, load(run)(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.smoke
def test_a_mixtral_with_lora_trains_resumes_and_merges_under_fsdp(ranks, tmp_path, chats):
    # With no load-balancing loss, which depends on how rows are batched and so has no plain counterpart.
    model = tiny.save_model(tmp_path / "model", "mixtral", num_local_experts=4, router_aux_loss_coef=0.0)
    settings = {"train__learning_rate": 1e-3, "train__gradient_checkpointing": True}
    run = ranks.resume(stopped_early(ranks, model, chats, compute__strategy="fsdp", **settings))
    assert_trained_as_plain_torch_does(run, global_batch=8)
    assert held(run) == [(50, 50)] * 2
    experts = [array for name, array in weights(run.output).items() if re.search("experts.*lora_B", name)]
    assert len(experts) == 4
    assert all(array.any() for array in experts)  # they start at zero
    assert_merges(run)


def test_auto_shards_a_full_fine_tune_whose_checkpoint_three_ranks_can_resume(ranks, tmp_path, chats):
    model = tiny.save_model(tmp_path / "model", tie_word_embeddings=True)
    run = stopped_early(
        ranks, model, chats, lora=False, compute__max_memory="1MiB", train__learning_rate=1e-3
    )
    assert "Strategy: fsdp, because the whole model takes" in notes(run)
    first, second = (path.stat().st_size for path in run.folder.glob("checkpoints/*/shards/*.distcp"))
    assert first == pytest.approx(second, rel=0.1)
    assert_trained_as_plain_torch_does(run.resume(processes=3).wait(), global_batch=8)
    assert held(run) == [(50, 50), pytest.approx((34, 34), abs=1)]
    assert_merges(run)


@needs_deepspeed
@pytest.mark.parametrize(("strategy", "of_weights"), [("zero2", 100), ("zero3", 50)])
def test_a_full_fine_tune_trains_resumes_and_merges_under_zero(
    ranks, tiny_model, chats, strategy, of_weights
):
    settings = {"lora": False, "train__learning_rate": 1e-3, "compute__offload": strategy == "zero2"}
    run = stopped_early(ranks, tiny_model, chats, compute__strategy=strategy, **settings)
    with pytest.raises(InputError, match="DeepSpeed cannot resume on 3"):
        run.resume(processes=3)
    assert_trained_as_plain_torch_does(ranks.resume(run), global_batch=8)
    assert held(run) == [(of_weights, 50)] * 2
    assert_merges(run)


@needs_deepspeed
def test_zero3_refuses_a_stop_token_that_it_could_not_train(ranks, tmp_path, chats):
    folder, model = tiny.save_model(tmp_path / "model"), tiny.build_model()
    model.lm_head.weight.data[2] = 0
    model.save_pretrained(folder)
    with pytest.raises(InputError, match=r"special token is untrained.*Use fsdp or zero2"):
        ranks.start(folder, chats, compute__strategy="zero3")


@needs_deepspeed
def test_lora_trains_under_the_users_own_offloading_json(tmp_path, tiny_model, chats):
    host = {"device": "cpu"}
    zero = {"stage": 3, "offload_optimizer": host, "offload_param": host, "reduce_bucket_size": "auto"}
    config = {"zero_optimization": zero, "train_batch_size": "auto", "bf16": {"enabled": "auto"}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    run = start(tiny_model, chats, **TWO_RANKS, compute__deepspeed=str(tmp_path / "ds.json"))
    (tmp_path / "ds.json").unlink()
    assert_trained_as_plain_torch_does(run.wait(), global_batch=8)
    assert held(run) == [pytest.approx((50, 50), abs=2)]  # ZeRO-3 keeps the smallest tensors whole
    assert_merges(run)
    assert run.register("sharded").version == 1
