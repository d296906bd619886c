"""Which layers get an adapter, and that the estimate counts the same ones."""

import json

import pytest
import torch
from transformers import Gemma3TextConfig

from nbfinetune import InputError, Recipe
from nbfinetune.model.lora_targets import Targets
from nbfinetune.plan.memory.shape import Shape
from nbfinetune.plan.model_config import language_config
from tests import families

pytestmark = pytest.mark.smoke


def targets(family, **lora):
    with torch.device("meta"):
        model = families.build(family)
    recipe = Recipe(model="any", data="any", lora=lora)
    return model, recipe, Targets.of(model, recipe.lora)


def leaves(names):
    return {name.rpartition(".")[2] for name in names}


@pytest.mark.parametrize("family", families.FAMILIES)
@pytest.mark.parametrize("lora", [{}, {"target_modules": ["q_proj", "o_proj"]}], ids=["all", "named"])
@pytest.mark.parametrize("written_by", ["the makers", "Transformers"])
def test_the_estimate_counts_what_is_adapted(family, lora, written_by):
    lora = {"target_modules": ["q_proj", "w2"]} if lora and family == "lfm2" else lora
    model, recipe, found = targets(family, **lora)
    kind, keys = families.FAMILIES[family]
    config = json.loads(model.config.to_json_string())
    if written_by == "the makers":
        text = (
            {"text_config": keys["text_config"] | {"model_type": f"{kind}_text"}}
            if "text_config" in keys
            else {}
        )
        config = {"model_type": kind, "num_hidden_layers": 4} | keys | text
    sizes = [model.get_submodule(name).weight.shape for name in found.target_modules]
    sizes += [model.get_parameter(name).shape for name in found.target_parameters]
    shape = Shape.of(language_config(config))
    assert shape.trainable(recipe) == sum(16 * sum(size[-2:]) * size[:-2].numel() for size in sizes)
    text_only = sum(part.numel() for name, part in model.named_parameters() if "vis" not in name)
    assert shape.parameters - shape.towers == pytest.approx(text_only, rel=0.04)


def test_names_reach_the_experts_and_never_a_tower():
    found = targets(
        "gemma4_moe", target_modules=["gate_proj", "up_proj", "q_proj"], modules_to_save=["down_proj"]
    )[2]
    assert leaves(found.target_parameters) == {"gate_up_proj"}
    assert all(".language_model." in name for name in found.target_modules + found.modules_to_save)
    assert leaves(targets("gpt_oss", target_modules=["down_proj"])[2].target_parameters) == {"down_proj"}
    found = targets("mixtral", target_modules=["w1", "w2", "w3", "gate"])[2]
    assert leaves(found.target_parameters) == {"gate_up_proj", "down_proj", "weight"}  # the router, as asked


@pytest.mark.parametrize(
    ("family", "lora", "message"),
    [
        ("gemma3", {"target_modules": ["q_proj", "fc1"]}, "'fc1' matches no layer of the language model"),
        ("qwen3_moe", {"target_modules": ["up_proj"]}, "Name both, or neither"),
        ("gpt_oss", {"lora_dropout": 0.1}, "lora_dropout does not work on a mixture's experts"),
        ("mixtral", {"use_dora": True}, "use_dora does not work"),
        ("nemotron_h", {"target_modules": ["out_proj"]}, "Mamba layer skips an adapter on out_proj"),
    ],
)
def test_what_would_not_be_trained_as_asked_is_refused(family, lora, message):
    with pytest.raises(InputError, match=message):
        targets(family, **lora)


def test_the_keys_that_gemma_3_leaves_out_have_the_defaults_of_transformers():
    found = language_config({"text_config": {"model_type": "gemma3_text"}})
    del found["adapter_config"]
    assert "vocab_size" in found
    assert found == {key: getattr(Gemma3TextConfig, key) for key in found}
