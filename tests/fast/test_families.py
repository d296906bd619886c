"""Families that `fast` runs through their own layers get the gradients of rows that are run alone."""

import copy
from dataclasses import asdict

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from nbfinetune.model import row_attention
from nbfinetune.model.lora_targets import Targets
from nbfinetune.model.miniature import small_config
from nbfinetune.model.served import published_class
from nbfinetune.prepare.packing_check import against_packing
from nbfinetune.recipe import Lora
from nbfinetune.train.engines.fast import stock
from tests import families, tiny
from tests.fast.reference import adapted, assert_same_gradients, random_rows, stock_gradients
from tests.fast.step import Step

OTHERS = {
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.5},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.3},
}


@pytest.mark.smoke
@pytest.mark.parametrize("family", [*families.FAMILIES, *OTHERS])
def test_a_family_gets_the_stock_gradients_however_the_step_is_cut(family, monkeypatch):
    monkeypatch.setattr(row_attention, "_QUERIES_AT_ONCE", 32)
    if family in OTHERS:
        model = tiny.build_model(family, **OTHERS[family], attn_implementation="eager")
    else:
        model = families.build(family)
    for name, parameter in adapted(model, None).named_parameters():
        parameter.requires_grad_("vis" not in name and "multi_modal" not in name)
        if name.endswith("A_log"):
            parameter.data.fill_(-5)  # with a quick decay, a row would forget the one before it anyway
    rows = random_rows()
    loss, gradients = stock_gradients(copy.deepcopy(model), rows)
    for *cut, offloaded in (([[0, 1, 2, 3]], 0, 1000, 0), ([[2], [3, 0, 1]], 9, 7, 1)):
        found = Step(copy.deepcopy(model), stock=True).run(rows, *cut, offloaded=offloaded)
        unused = {name for name, gradient in gradients.items() if gradient is None}
        assert not any(found[1].pop(name).any() for name in unused)
        assert_same_gradients(found, (loss, {name: gradients[name] for name in found[1]}), 1e-5)


@pytest.mark.smoke
@pytest.mark.parametrize(
    "family", ["qwen3_moe", "qwen3_5_moe", "gemma4_moe", "gpt_oss", "nemotron_h", "mixtral"]
)
def test_an_adapter_on_routed_tokens_has_pefts_gradients_and_copies_no_expert(family, monkeypatch):
    model, rows = families.build(family), random_rows()
    model = adapted(model, asdict(Targets.of(model, Lora())))
    expected, step = stock_gradients(copy.deepcopy(model), rows), Step(model, stock=True)
    with monkeypatch.context() as patch:
        patch.delattr("torch.nn.utils.parametrize.register_parametrization")  # how PEFT makes its copy
        assert_same_gradients(step.run(rows, [[2], [3, 0, 1]], 1), expected, 1e-5)
    step.decoder.release()
    assert stock_gradients(model, rows)[0] == expected[0]


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("nemotron_h", {"modules_to_save": ["conv1d"]}),
        ("qwen3_5", {"modules_to_save": ["conv1d", "linear_attn.norm"]}),
        ("lfm2", {"use_dora": True}),
        ("gemma3", {"use_rslora": True}),
    ],
)
def test_other_adapters_get_pefts_gradients_and_a_release_restores_every_module(family, lora):
    model, rows = families.build(family), random_rows()
    model = adapted(model, asdict(Targets.of(model, Lora())) | lora)
    expected, step = stock_gradients(copy.deepcopy(model), rows), Step(model, stock=True)
    assert_same_gradients(step.run(rows, recomputed=1), expected, 1e-5)
    step.decoder.release()
    assert stock_gradients(model, rows)[0] == expected[0]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4", "lfm2"])
def test_a_gated_mlp_is_folded_and_its_adapters_are_read_again_after_a_change(family):
    model, rows = families.build(family), random_rows()
    model = adapted(model, asdict(Targets.of(model, Lora())))
    reference, step = copy.deepcopy(model), Step(model, stock=True)
    assert len(step.decoder._quick.folded.mlps) == len(step.decoder.layers)
    step.run(rows)
    for parameter in (*step.trained.values(), *(p for p in reference.parameters() if p.requires_grad)):
        parameter.data *= 0.5
    model.zero_grad(set_to_none=False)
    assert_same_gradients(step.run(rows, [[2], [3, 0, 1]], 1), stock_gradients(reference, rows), 1e-5)


@pytest.mark.parametrize(
    "act", [torch.nn.GELU(), torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Hardtanh(-1, 7))]
)
def test_an_mlp_that_computes_something_else_keeps_its_own_code(act):
    model, rows = tiny.build_model(), random_rows()
    model.model.layers[0].mlp.act_fn = act
    model = adapted(model, {})
    expected, step = stock_gradients(copy.deepcopy(model), rows), Step(model, stock=True)
    assert list(step.decoder._quick.folded.mlps) == [step.decoder.layers[1].mlp]
    assert_same_gradients(step.run(rows), expected, 1e-5)


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
def test_rows_stay_apart_after_an_evaluation_has_reset_the_modules(family, tmp_path):
    model, rows = families.load(families.save(family, tmp_path)), random_rows()
    model = adapted(model, asdict(Targets.of(model, Lora())))
    expected, step = stock_gradients(copy.deepcopy(model), rows), Step(model, stock=True)
    step.run(rows)
    model.eval().train().zero_grad(set_to_none=False)
    assert_same_gradients(step.run(rows), expected, 1e-5)
    model.eval()
    step.decoder.release()


def config_of(family):
    return AutoConfig.for_model(families.FAMILIES[family][0], **copy.deepcopy(families.FAMILIES[family][1]))


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "nemotron_h"])
def test_the_check_finds_state_that_leaks_from_row_to_row(family, monkeypatch):
    config = config_of(family)
    assert against_packing(published_class(config), config) is None
    monkeypatch.setattr(stock, "is_mixer", lambda _: False)
    monkeypatch.setattr(stock.QuickModules, "turn", lambda _, on: None)
    assert "outputs differ from the model's own" in against_packing(published_class(config), config)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layers"), [("gemma4_text", 18), ("gemma3n_text", 35)])
def test_the_check_keeps_a_few_layers_that_share_keys_and_takes_no_rounding_for_a_difference(kind, layers):
    config = AutoConfig.for_model(kind, num_hidden_layers=layers, num_kv_shared_layers=layers // 3)
    small = small_config(config)
    assert small.num_hidden_layers < layers
    assert set(small.layer_types[-small.num_kv_shared_layers :]) == set(config.layer_types)
    assert against_packing(AutoModelForCausalLM, config) is None


@pytest.mark.slow
def test_a_norms_unused_buffer_is_not_taken_for_its_weight():
    assert against_packing(AutoModelForCausalLM, AutoConfig.for_model("falcon_mamba")) is None


def test_the_check_reaches_a_window_that_is_longer_than_its_rows(monkeypatch):
    config = AutoConfig.for_model("gemma3_text", num_hidden_layers=2, sliding_window=4096)
    assert against_packing(AutoModelForCausalLM, config) is None
    assert against_packing(AutoModelForSequenceClassification, config) is None
    monkeypatch.setattr(row_attention.Mask, "of", lambda _, *where: causal(*where))
    assert "differ" in against_packing(AutoModelForCausalLM, config)


def test_for_a_gpu_the_check_finds_a_mask_that_the_kernel_would_not_apply(monkeypatch):
    config = AutoConfig.for_model("gemma3_text", num_hidden_layers=2)
    assert against_packing(AutoModelForCausalLM, config, on_gpu=True) is None

    def with_a_gap(window):
        return lambda _, __, query, key: (key > query - window) & (key != query - 14)

    monkeypatch.setattr("transformers.masking_utils.sliding_window_overlay", with_a_gap)
    assert against_packing(AutoModelForCausalLM, config) is None
    assert "differ" in against_packing(AutoModelForCausalLM, config, on_gpu=True)


def causal(*where, of=row_attention.Mask.of):
    return of(row_attention.Mask(lambda _, __, query, key: key <= query, 0), *where)


@pytest.mark.parametrize(("family", "reason"), [("phi", "outputs differ"), ("bloom", "outputs differ")])
def test_a_head_with_a_bias_and_a_model_with_its_own_attention_are_found_out(family, reason):
    assert reason in against_packing(AutoModelForCausalLM, AutoConfig.for_model(family, num_hidden_layers=2))
