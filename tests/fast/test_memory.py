"""The estimate against the tensors that a GPU's step holds, at real sizes, on torch's meta device."""

import weakref
from dataclasses import asdict, replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from nbfinetune import Recipe
from nbfinetune.model.lora_targets import Targets
from nbfinetune.plan.memory import usage
from nbfinetune.plan.memory.budget import MLP_TILE, Savings
from nbfinetune.plan.memory.shape import Shape
from nbfinetune.plan.memory.tokens import Tokens
from nbfinetune.recipe import Lora
from nbfinetune.train.device import Device
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.head import Head
from tests.fast.step import Step

pytest.importorskip("triton", reason="Triton is not installed; it exists for Linux only")
from nbfinetune.train.engines.fast import attention_kernels, kernels

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


class NoDevice(Device):
    torch_device = torch.device("meta")

    def offload(self, tensor):
        return torch.empty((), dtype=tensor.dtype).expand(tensor.shape)


class Peak(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.now = self.most = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            return True  # Transformers asks whether the mask is all ones
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in given:
                    given.add(id(storage))
                    self.add(storage.nbytes())
                    weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.now += size
        self.most = max(self.most, self.now)


@pytest.fixture(autouse=True)
def no_launches(monkeypatch):
    monkeypatch.setattr(type(kernels._norm), "run", lambda *_, **__: None)
    monkeypatch.setattr(attention_kernels, "_generation", lambda _: (9, 0))


def peak_of(config, lengths, budget):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = get_peft_model(model, LoraConfig(r=16, **asdict(Targets.of(model, Lora())))).train()
    step = Step(model, kernels, torch.bfloat16, NoDevice(), stock=config.model_type != "llama")
    step.decoder.take_adapters()
    batch = PackedBatch.of_lengths(lengths, step.device)
    head = Head.of(config, kernels, batch.targets, budget.head_chunk)
    with Peak() as peak:
        hidden = step.decoder(batch, budget.savings(sum(lengths)))
        loss = head.cross_entropy(hidden, model.get_output_embeddings().weight, 1.0)[0]
        del hidden
        loss.backward()
    return peak.most


def setting_of(config, lengths, **keys):
    recipe, tokens = Recipe(model="m", data="d", **keys), Tokens(sum(lengths), sum(lengths), max(lengths))
    return usage.Setting(
        recipe, Shape.of(config.to_dict()), tokens, "text", "fast", "ddp", "bf16", 1, True, False
    )


@pytest.mark.parametrize(("tokens", "gib", "offloaded"), [(40_000, 5, 0), (100_000, 10, 1), (100_000, 1, 3)])
def test_a_long_row_is_tiled_then_offloaded_and_takes_what_the_budget_says(tokens, gib, offloaded):
    config = AutoConfig.for_model("llama", num_hidden_layers=4, **LLAMA_8B)
    budget = usage._fused_budget(setting_of(config, [tokens]), gib * usage.GIB)
    assert budget.savings(tokens) == Savings(3, offloaded, MLP_TILE)
    assert peak_of(config, [tokens], budget) == pytest.approx(
        budget.need_with(tokens, budget.savings(tokens)), rel=0.1
    )


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma3_text"])
def test_a_familys_own_layers_offload_a_long_rows_inputs(kind):
    sizes = {"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 24, "vocab_size": 16384}
    config, tokens = AutoConfig.for_model(kind, **sizes), 50_000
    setting = setting_of(config, [tokens])
    roomy = replace(usage._stock_budget(setting, 0), free=0, can_offload=False)
    tight = replace(roomy, free=roomy.need(tokens, 23) - 20 * tokens * roomy.stream, can_offload=True)
    assert tight.savings(tokens).offloaded in (20, 21)
    saved = peak_of(config, [tokens], roomy) - (peak := peak_of(config, [tokens], tight))
    assert saved == pytest.approx(20 * tokens * roomy.stream, rel=0.1)
    assert 0.85 * peak < usage._fast(setting, tight) < 1.35 * peak


def test_8b_qlora_fits_a_row_of_100_000_tokens_in_24_gib_with_the_hosts_help():
    config = AutoConfig.for_model("llama", num_hidden_layers=32, **LLAMA_8B)
    memory = usage.memory_of(setting_of(config, [100_000], load_in_4bit=True), 24 * usage.GIB)
    assert memory.peak + usage.CUDA_CONTEXT < 24 * usage.GIB and memory.offloaded > 10 * usage.GIB
    assert memory.offloaded % usage.GIB == 0  # a layer's input of 0.76 GiB is pinned as a whole one


def test_qwen3_30b_a3b_fits_in_24_gib_with_its_experts_in_4_bits():
    sizes = {"num_hidden_layers": 48, "hidden_size": 2048, "moe_intermediate_size": 768, "head_dim": 128}
    config = AutoConfig.for_model("qwen3_moe", num_experts=128, **sizes)
    setting = setting_of(config, [2048], load_in_4bit=True, lora={"target_modules": ["q_proj", "v_proj"]})
    assert usage.memory_of(setting, 24 * usage.GIB).peak + usage.CUDA_CONTEXT < 24 * usage.GIB
    assert usage.memory_of(replace(setting, engine="trl"), 24 * usage.GIB).weights > 54 * usage.GIB


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("qwen3_5_text", {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8}),
        ("qwen3_moe", {"hidden_size": 4096, "moe_intermediate_size": 1536, "head_dim": 128}),
        ("gemma3_text", {"hidden_size": 1152, "intermediate_size": 6912, "num_attention_heads": 4}),
        ("gpt_oss", {}),
        ("lfm2", {"hidden_size": 1024, "intermediate_size": 6656, "full_attn_idxs": [2]}),
    ],
)
def test_a_familys_own_layers_take_what_the_estimate_says(kind, sizes):
    """With a small vocabulary, so that the layers decide."""
    config = AutoConfig.for_model(kind, num_hidden_layers=8, vocab_size=16384, **sizes)
    setting = setting_of(config, lengths := [900, 300, 2000, 800])
    budget = usage._stock_budget(setting, 100 * usage.GIB)
    assert peak_of(config, lengths, budget) == pytest.approx(usage._fast(setting, budget), rel=0.15)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("granitemoe", {"intermediate_size": 128, "num_experts_per_tok": 8}),
        ("qwen3_moe", {"moe_intermediate_size": 96, "num_experts": 8, "head_dim": 128}),
        ("mixtral", {"intermediate_size": 896}),
        ("gpt_oss", {"intermediate_size": 256, "num_local_experts": 8}),
    ],
)
def test_on_a_cpu_a_layer_with_experts_keeps_what_the_estimate_says(kind, sizes):
    common = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 200}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, num_hidden_layers=2, **common, **sizes)
    )
    setting = replace(setting_of(model.config, [128]), precision="fp32", on_gpu=False)
    model = get_peft_model(model, LoraConfig(r=16, **asdict(Targets.of(model, Lora()))))
    kept = Step(model, stock=True).decoder.measure()["kept"]
    assert usage.autograd_layer_bytes(setting) == pytest.approx(kept, rel=0.1)
