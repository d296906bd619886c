"""What comes out is the model that went in, for the families that people tune."""

import json
import re
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import nbfinetune
from nbfinetune import InputError
from nbfinetune.data.store.cache import hash_files
from nbfinetune.runs.files import read_json, write_json
from tests import families, tiny
from tests.fast.reference import stock_gradients
from tests.notebook.kernel import Kernel
from tests.train.test_training import all_rows
from tests.training import curve, notes, recipe

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]
IDS = torch.arange(3, 60)[None]
TOWERS_AND_ROUTERS = r"vis(ual|ion)|multi_modal|router|\.gate\.|shared_expert_gate|mtp\."


def stored(folder, name="model"):
    return load_file(folder / f"{name}.safetensors")


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def assert_is_whole(merged, base, untouched=TOWERS_AND_ROUTERS):
    """MXFP4 tensors are unpacked."""
    before, after = stored(base), stored(merged)
    assert after.keys() == {re.sub("_(blocks|scales)$", "", name) for name in before}
    for name in before.keys() & after.keys():
        if re.search(untouched, name):
            assert torch.equal(before[name].to(after[name].dtype), after[name]), name
    for path in base.iterdir():
        assert (merged / path.name).is_file()
        if path.name in (*families.SIDE_FILES, "preprocessor_config.json"):
            assert (merged / path.name).read_bytes() == path.read_bytes()
    assert (
        read_json(merged / "config.json")["architectures"] == read_json(base / "config.json")["architectures"]
    )


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[pytest.mark.smoke] * (name in ("qwen3_5_moe", "gemma4", "gpt_oss")))
        for name in families.FAMILIES
        if name != "mixtral"
    ],
)
def test_a_family_goes_from_the_cell_to_a_merged_folder_like_its_base(tmp_path, chats, family):
    base, kernel = families.save(family, tmp_path / "base"), Kernel(str(tmp_path))
    try:
        kernel.printed("%load_ext nbfinetune")
        cell = f"model: {base}\ndata: {{source: {chats}, eval: 4}}\ncompute: {{gpus: 0}}"
        cell += "\nsamples: {prompts: [Count., Count on.], max_new_tokens: 2}"
        kernel.printed(f"%%finetune run --name it\n{cell}\ntrain: {{max_steps: 3, learning_rate: 1e-2}}")
        kernel.printed("run.merge('merged', dtype='fp32')")
    finally:
        kernel.close()
    run, merged = nbfinetune.Run("it"), tmp_path / "merged"
    assert_is_whole(merged, base)
    assert "Engine: fast" in notes(run) and "unanswered" not in notes(run)

    adapter = stored(run.output, "adapter_model")
    assert not [name for name in adapter if re.search(TOWERS_AND_ROUTERS, name)]
    assert all(tensor.any() for tensor in adapter.values())  # none is dead
    assert any(".experts." in name for name in adapter) == any(".experts." in name for name in stored(base))
    found = nbfinetune.estimate(recipe(base, chats), read_data=False)
    assert found.trainable_parameters == sum(tensor.numel() for tensor in adapter.values())

    tuned = PeftModel.from_pretrained(families.load(base), run.output)
    assert (logits(tuned) - logits(families.load(base))).abs().max() > 0.1
    torch.testing.assert_close(logits(families.load(merged)), logits(tuned), atol=2e-4, rtol=0)
    held_out = all_rows(run.folder / "data" / "eval.arrow")
    plain_loss = stock_gradients(tuned.requires_grad_(), held_out)[0]
    assert curve(run, "eval_loss")[3] == pytest.approx(plain_loss, abs=1e-4)


def test_a_merge_never_takes_a_published_weight_for_a_trained_one_that_is_lost(ranks, tmp_path, chats):
    run = ranks.start(families.save("gpt_oss", tmp_path / "base"), chats, lora=False, train__max_steps=1)
    weights = stored(run.output)
    del weights["model.layers.1.mlp.experts.down_proj"]
    (run.output / "model.safetensors").unlink()
    save_file(weights, run.output / "model.safetensors")
    with pytest.raises(nbfinetune.RunError, match=r"have no model\.layers\.1\.mlp\.experts\.down_proj"):
        run.merge()


@pytest.mark.parametrize(("family", "strategy"), [("qwen3_5", "ddp"), ("gemma3", "fsdp"), ("gpt_oss", "ddp")])
def test_a_full_fine_tune_on_two_ranks_keeps_what_text_does_not_reach(
    ranks, tmp_path, chats, family, strategy
):
    base = families.save(family, tmp_path / "base")
    settings = {"lora": False, "train__weight_decay": 0.5, "train__max_steps": 2, "data__eval": 4}
    run = ranks.start(base, chats, compute__processes=2, compute__strategy=strategy, **settings)
    for merged in (run.merge(dtype="fp32"), run.merge(checkpoint=2, dtype="fp32")):
        assert_is_whole(merged, base, r"vis(ual|ion)|multi_modal|mtp\.")
        # Here the routers learn, so training adds their loss. Evaluation does not.
        plain_loss = stock_gradients(families.load(merged), all_rows(run.folder / "data" / "eval.arrow"))[0]
        assert curve(run, "eval_loss")[2] == pytest.approx(plain_loss, abs=1e-4)
    assert (curve(run)[1] > curve(run, "eval_loss")[0] + 1) == (family == "gpt_oss")


@pytest.mark.parametrize(
    ("family", "strategy"),
    [
        ("qwen3_5_moe", "ddp"),
        ("gemma4", "fsdp"),
        ("gpt_oss", "fsdp"),
        ("nemotron_h", "ddp"),
        ("lfm2", "fsdp"),
    ],
)
def test_fast_on_two_ranks_has_the_losses_and_gradients_of_trl_on_one(
    ranks, tmp_path, chats, family, strategy
):
    base, common = (
        families.save(family, tmp_path / "base"),
        {"train__max_steps": 2, "train__learning_rate": 1e-3},
    )
    trl = ranks.start(base, chats, engine="trl", train__per_device_train_batch_size=4, **common)
    fast = ranks.start(base, chats, compute__processes=2, compute__strategy=strategy, **common)
    assert "Engine: fast" in notes(fast)
    for column in ("loss", "grad_norm"):
        assert curve(fast, column) == pytest.approx(curve(trl, column), rel=1e-5)


def test_experts_give_the_same_losses_however_they_are_batched_and_can_be_trained_on(ranks, tmp_path, chats):
    base, common = families.save("qwen3_moe", tmp_path / "base"), {"train__max_steps": 3, "data__eval": 4}
    one = ranks.start(base, chats, train__per_device_train_batch_size=4, **common)
    two = ranks.start(base, chats, compute__processes=2, **common)
    assert curve(two) == pytest.approx(curve(one), abs=1e-4)
    more = ranks.start(two, chats, **common)
    assert curve(more, "eval_loss")[0] == pytest.approx(curve(two, "eval_loss")[3], abs=1e-5)
    tuned = PeftModel.from_pretrained(families.load(base), more.output)
    torch.testing.assert_close(logits(families.load(more.merge())), logits(tuned), atol=2e-4, rtol=0)


def text_only_adapter(base, folder):
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(base), LoraConfig(target_modules="all-linear")
    )
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    return model


def test_an_adapter_of_the_language_model_alone_is_trained_on_with_the_published_names(
    ranks, tmp_path, chats
):
    base = families.save("qwen3_5", tmp_path / "base")
    earlier = text_only_adapter(base, tmp_path / "adapter")
    run = ranks.start(tmp_path / "adapter", chats, train__max_steps=1, train__learning_rate=0)
    tuned = PeftModel.from_pretrained(families.load(base), run.output)
    assert all(".language_model." in name for name in stored(run.output, "adapter_model"))
    torch.testing.assert_close(logits(tuned), logits(earlier), atol=1e-5, rtol=0)

    weights = stored(tmp_path / "adapter", "adapter_model")
    save_file(dict(list(weights.items())[1:]), tmp_path / "adapter" / "adapter_model.safetensors")
    with pytest.raises(InputError, match="does not fit its base model"):
        ranks.start(tmp_path / "adapter", chats)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_moe"])
def test_a_run_with_a_plan_of_version_1_goes_on_by_its_rules_and_merges_whole(ranks, tmp_path, chats, family):
    base = families.save(family, tmp_path / "base")
    run = ranks.start(base, chats, engine="trl", train__max_steps=2, train__save_steps=1)

    def again(kept):
        for path in (run.folder / "checkpoints").glob("checkpoint-*"):
            if path.name != kept:
                shutil.rmtree(path)
        last = max((run.folder / "attempts").iterdir()) / "exit.json"
        write_json(last, read_json(last) | {"state": "stopped"})
        return stored(ranks.resume(run).output, "adapter_model")

    plan = read_json(run.folder / "plan.json")
    write_json(
        run.folder / "plan.json", {k: v for k, v in plan.items() if k not in ("version", "model_fingerprint")}
    )
    whole = again(None)
    earlier = text_only_adapter(base, tmp_path / "adapter")
    assert whole.keys() == stored(tmp_path / "adapter", "adapter_model").keys()
    torch.testing.assert_close(again("checkpoint-1"), whole, atol=0, rtol=0)
    (run.folder / "exports" / "merged").mkdir(parents=True)  # as that version left it
    kept = {"digest": hash_files([run.output / "adapter_model.safetensors"]), "drift": None}
    write_json(run.folder / "exports" / "merged.json", kept)
    assert_is_whole(run.merge(), base, r"visual|mtp\.")
    tuned = PeftModel.from_pretrained(earlier.unload(), run.output)
    torch.testing.assert_close(logits(families.load(run.merge())), logits(tuned), atol=2e-4, rtol=0)


def test_a_model_with_towers_classifies_chats_and_serves(ranks, tmp_path, chats):
    base = families.save("qwen3_5", tmp_path / "base")
    (table := tmp_path / "moods.csv").write_text(
        "text,label\n" + "".join(f"day {n},{'ab'[n % 2]}\n" for n in range(12))
    )
    classifier = ranks.start(base, table, train__max_steps=2)
    run = ranks.start(base, chats, load_in_4bit=True, lora__target_modules=["q_proj", "down_proj"])
    assert read_json(classifier.merge() / "config.json")["id2label"] == {"0": "a", "1": "b"}
    assert_is_whole(run.merge(), base)
    answer = run.chat("Count to 3, 5.", max_new_tokens=6)
    with run.serve() as server:
        request = {"messages": [{"role": "user", "content": answer.prompt}], "max_tokens": 6}
        assert server.predict(request)[0]["choices"][0]["message"]["content"] == answer.tuned


@pytest.mark.parametrize(
    ("quantisation", "settings", "message"),
    [
        ({"quant_method": "mxfp4"}, {"load_in_4bit": True, "engine": "trl"}, "load_in_4bit: .* MXFP4"),
        ({"quant_method": "unheard_of"}, {}, "quantised with unheard_of, which cannot be trained"),
        ({"quant_method": "bitsandbytes"}, {"lora": False}, "only an adapter can be trained"),
    ],
)
def test_quantised_files_that_cannot_be_trained_so_are_refused_before_they_load(
    ranks, tmp_path, chats, quantisation, settings, message
):
    base = tiny.save_model(tmp_path / "base")
    config = AutoConfig.from_pretrained(base).to_dict() | {"quantization_config": quantisation}
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        ranks.start(base, chats, **settings)


@pytest.mark.parametrize("engine", ["fast", "trl"])
def test_a_pad_token_that_the_model_lacks_is_not_used(ranks, tmp_path, chats, engine):
    from transformers import AutoTokenizer

    base = tiny.save_model(tmp_path / "base", vocab_size=259)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(base)
    (base / "special_tokens_map.json").write_text('{"pad_token": "[PAD]"}')
    run = ranks.start(base, chats, engine=engine, data__eval=4)
    assert curve(run, "eval_loss")[6] < curve(run, "eval_loss")[0]
    assert AutoTokenizer.from_pretrained(run.merge()).pad_token_id < 259
