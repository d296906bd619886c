"""The hand-written step must give the gradients of the stock model under autograd."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from nbfinetune.train.engines.fast.projections import Folded, Stock
from tests import tiny
from tests.fast.reference import FAMILIES, adapted, assert_same_gradients, random_rows, stock_gradients
from tests.fast.step import Step

CUTS = {
    "whole": ([[0, 1, 2, 3]], 0, 1000),
    "in pieces": ([[2], [0, 3], [1]], 0, 7),
    "half recomputed": ([[0, 1], [2, 3]], 1, 1000),
    "all recomputed": ([[0, 1, 2, 3]], 2, 16),
}


def check(model, cut="half recomputed", stock=False, by_log_probs=False):
    rows = random_rows()
    expected = stock_gradients(copy.deepcopy(model), rows)
    assert_same_gradients(Step(model, stock=stock).run(rows, *CUTS[cut], by_log_probs), expected, 1e-5)


@pytest.mark.smoke
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_the_stock_gradients_however_the_step_is_cut(family, lora, cut):
    model_type, changes = FAMILIES[family]
    check(adapted(tiny.build_model(model_type, **changes), {} if lora else None), cut)


@pytest.mark.smoke
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_so_does_the_decoder_that_is_sharded_and_a_loss_made_of_log_probs(family, lora):
    model_type, changes = FAMILIES[family]
    check(
        adapted(tiny.build_model(model_type, **changes), {} if lora else None), stock=True, by_log_probs=True
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "r": 3},
        {"r": 1},
        {"r": 40},
        {"use_dora": True},
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["layers.1.mlp.up_proj"]},
        {"target_modules": ["embed_tokens", "o_proj"]},
        {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}},
        {"modules_to_save": ["embed_tokens", "lm_head", "norm", "down_proj"], "target_modules": ["q_proj"]},
    ],
    ids=str,
)
def test_each_kind_of_adapter_gets_the_stock_gradients(settings):
    check(adapted(tiny.build_model(), settings))


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("cut", CUTS)
def test_with_longrope_each_row_has_the_positions_that_it_has_alone(cut, stock):
    model_type, changes = FAMILIES["phi3"]
    # The rows have 37, 2, 70 and 21 tokens. The last of the 37 takes the first row over the limit.
    rope = changes["rope_parameters"] | {"original_max_position_embeddings": 36}
    changes = changes | {"original_max_position_embeddings": 36, "rope_parameters": rope}
    check(adapted(tiny.build_model(model_type, **changes), {}), cut, stock)


def test_the_sliding_window_in_these_tests_changes_the_result():
    rows = random_rows()
    losses = [
        stock_gradients(tiny.build_model("mistral", sliding_window=size), rows)[0] for size in (9, None)
    ]
    assert abs(losses[0] - losses[1]) > 1e-3


def test_a_4_bit_base_gets_the_stock_gradients(tmp_path):
    tiny.build_model(intermediate_size=128).save_pretrained(tmp_path)
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )

    def load():
        return adapted(
            AutoModelForCausalLM.from_pretrained(
                tmp_path, quantization_config=four_bits, device_map={"": "cpu"}
            ),
            {},
        )

    rows = random_rows()
    assert_same_gradients(
        Step(load()).run(rows, *CUTS["half recomputed"]), stock_gradients(load(), rows), 1e-5
    )


@pytest.mark.parametrize("lora", [{}, {"target_modules": ["up_proj"]}, {"use_dora": True}, None], ids=str)
@pytest.mark.parametrize("recomputed", [0, 1, 2])
def test_a_tiled_mlp_and_offloaded_inputs_change_no_gradient(lora, recomputed):
    model, rows = adapted(tiny.build_model(), lora), random_rows()
    expected = stock_gradients(copy.deepcopy(model), rows)
    assert_same_gradients(Step(model).run(rows, None, recomputed, tile=24, offloaded=1), expected, 1e-5)


def test_a_tile_drops_the_same_values_in_both_of_its_passes():
    model, rows = adapted(tiny.build_model(), {"lora_dropout": 0.5}), random_rows()

    def run(**savings):
        torch.manual_seed(1)
        return Step(copy.deepcopy(model)).run(rows, **savings)

    assert_same_gradients(run(tile=1000), run(), 1e-6)
    assert_same_gradients(run(tile=24, recomputed=2), run(tile=24), 0)


def test_a_recomputed_layer_drops_the_same_values_again():
    model = adapted(tiny.build_model(), {"lora_dropout": 0.5})
    results = []
    for recomputed in (0, 2):
        torch.manual_seed(1)
        results.append(Step(copy.deepcopy(model)).run(random_rows(), [[0, 1], [2, 3]], recomputed, 100))
    assert_same_gradients(*results, 0)


def test_plain_lora_is_folded_and_the_model_still_answers_as_before():
    model = get_peft_model(
        tiny.build_model(), LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"])
    )
    ids = torch.from_numpy(np.arange(20))[None]
    before = model(ids).logits
    layer = Step(model).decoder.layers[0]
    assert [type(projection) for projection in layer.projections] == [Folded, Folded, Folded, Stock]
    torch.testing.assert_close(model(ids).logits, before)


@pytest.mark.slow
def test_in_bf16_a_small_adapter_moves_the_loss_as_it_does_in_peft():
    """PEFT adds an adapter's term to a result that is already rounded, which swallows most of a small one."""
    rows = random_rows((100,) * 2, words=8)
    model = get_peft_model(
        tiny.build_model(hidden_size=512, intermediate_size=1024, initializer_range=0.04).bfloat16(),
        LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"),
    )
    exact = copy.deepcopy(model).float()
    fast = Step(copy.deepcopy(model), dtype=torch.bfloat16)

    def losses():
        ours = fast.run(rows)[0]
        return np.array([stock_gradients(exact, rows)[0], ours, stock_gradients(model, rows)[0]])

    before = losses()
    trained = ([p for p in one.parameters() if p.requires_grad] for one in (exact, fast.model, model))
    for twins in zip(*trained, strict=True):
        step = -5e-5 * twins[0].grad.sign()  # Adam's first
        for parameter in twins:
            parameter.data += step
    true, ours, stock = before - losses()
    assert stock < 0.7 * true
    assert ours == pytest.approx(stock, abs=0.1 * true)
