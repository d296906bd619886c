"""The layer-by-layer merge, against PEFT's own merge of the whole model."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from nbfinetune import RunError
from nbfinetune.export import shards
from nbfinetune.export.fold import fold
from tests import tiny

pytestmark = pytest.mark.smoke
IDS = torch.arange(3, 40)[None]
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def adapted(folder, kind="llama", model=None, dtype=torch.float32, cls=AutoModelForCausalLM, **lora):
    """Saves a base, and an adapter whose every weight has moved."""
    tiny.build_model(kind, **model or {}).to(dtype).save_pretrained(folder / "base")
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | lora)
    trained = get_peft_model(cls.from_pretrained(folder / "base"), config)
    for parameter in trained.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + 0.05 * torch.randn_like(parameter)
    trained.save_pretrained(folder / "adapter")


def folded(folder, dtype=torch.float32, cls=AutoModelForCausalLM):
    with torch.device("meta"):
        model = cls.from_config(AutoConfig.from_pretrained(folder / "base"), dtype=dtype)
    (folder / "merged").mkdir()
    fold(model, folder / "base", folder / "adapter", dtype, folder / "merged")
    merged, found = cls.from_pretrained(folder / "merged", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    return merged


def unmerged(folder, cls=AutoModelForCausalLM):
    return PeftModel.from_pretrained(cls.from_pretrained(folder / "base"), folder / "adapter")


def stored(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


CASES = {
    "rsLoRA": {"use_rslora": True},
    "DoRA": {"use_dora": True},
    "ranks by module": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}},
    "tied": {"model": TIED},
    "tied, with a trained head": {"model": TIED, "modules_to_save": ["lm_head"]},
    "tied, with new tokens": {"model": TIED, "trainable_token_indices": [260, 261]},
    "new tokens": {"trainable_token_indices": {"embed_tokens": [260], "lm_head": [260]}},
    "adapted embeddings": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "biases": {"kind": "qwen2", "bias": "all"},
    "PiSSA": {"init_lora_weights": "pissa"},
    "GPT-2": {"kind": "gpt2"},
    "Mixtral": {"kind": "mixtral", "model": {"num_local_experts": 12}},
    "Qwen's experts": {"kind": "qwen3_moe", "model": EXPERTS},
    "a classifier": {"cls": AutoModelForSequenceClassification, "task_type": "SEQ_CLS"},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_files_are_those_of_pefts_merge(tmp_path, monkeypatch, case):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    cls = case.get("cls", AutoModelForCausalLM)
    adapted(tmp_path, **case)
    merged, reference = folded(tmp_path, cls=cls), unmerged(tmp_path, cls)
    torch.testing.assert_close(merged(IDS).logits, reference(IDS).logits, atol=1e-4, rtol=0)
    reference.merge_and_unload().save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(stored(tmp_path / "merged"), stored(tmp_path / "theirs"), atol=0, rtol=0)
    assert len(list((tmp_path / "merged").glob("model-*.safetensors"))) > 2


def test_a_16_bit_base_stays_so_and_has_pefts_bits(tmp_path):
    adapted(tmp_path, model={"intermediate_size": 9000}, dtype=torch.bfloat16, modules_to_save=["lm_head"])
    assert folded(tmp_path, torch.bfloat16).dtype == torch.bfloat16
    unmerged(tmp_path).merge_and_unload().save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(stored(tmp_path / "merged"), stored(tmp_path / "theirs"), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_on_a_tied_head_leaves_the_embeddings_alone(tmp_path):
    adapted(tmp_path, model=TIED, target_modules=["lm_head", "q_proj"])
    torch.testing.assert_close(
        folded(tmp_path)(IDS).logits, unmerged(tmp_path)(IDS).logits, atol=1e-4, rtol=0
    )
    assert json.loads((tmp_path / "merged" / "config.json").read_text())["tie_word_embeddings"] is False


def test_a_pickled_base_with_no_prefix_merges(tmp_path):
    adapted(tmp_path, "gpt2")
    reference = unmerged(tmp_path)(IDS).logits
    old = {name.removeprefix("transformer."): value for name, value in stored(tmp_path / "base").items()}
    torch.save(old, tmp_path / "base" / "pytorch_model.bin")
    (tmp_path / "base" / "model.safetensors").unlink()
    torch.testing.assert_close(folded(tmp_path)(IDS).logits, reference, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda name, value: {name.replace("layers.", "_orig_mod.layers."): value},
            "match nothing.*_orig_mod",
        ),
        (lambda name, value: {}, "are missing"),
        (lambda name, value: {name: value[:0]}, "does not fit"),
        (lambda name, value: {name: value * torch.nan}, "NaN"),
    ],
)
def test_a_damaged_adapter_is_an_error_and_leaves_no_config(tmp_path, change, message):
    adapted(tmp_path)
    weights = {name: value.clone() for name, value in stored(tmp_path / "adapter").items()}
    changed = change(*weights.popitem())
    save_file(weights | changed, tmp_path / "adapter" / "adapter_model.safetensors")
    with pytest.raises(RunError, match=message):
        folded(tmp_path)
    assert not (tmp_path / "merged" / "config.json").exists()
