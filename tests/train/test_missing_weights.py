"""A run never trains on weights that are random because the model's files lack them."""

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from nbfinetune import InputError
from nbfinetune.model.missing_weights import refusing_missing
from tests import seeing, tiny
from tests.training import curve

pytestmark = pytest.mark.slow


def rewritten(folder, rename):
    weights = load_file(file := folder / "model.safetensors")
    save_file({rename(name): weights[name] for name in weights if rename(name)}, file, {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("rename", "message", "keys"),
    [
        (lambda name: f"_orig_mod.{name}", r"such as `lm_head\.weight`.* such as `_orig_mod\.", {}),
        (
            lambda name: "lm_head" not in name and name,
            "lack 1 of the model's tensors",
            {"load_in_4bit": True},
        ),
        (lambda name: "layers.1.mlp" not in name and name, r"lack 3 .*layers\.1\.mlp", {"engine": "trl"}),
    ],
    ids=["compiled", "no head", "a lost shard"],
)
def test_files_that_lack_weights_are_refused(ranks, tmp_path, chats, rename, message, keys):
    with pytest.raises(InputError, match=message):
        ranks.start(rewritten(tiny.save_model(tmp_path / "base"), rename), chats, **keys)


@pytest.mark.smoke
def test_so_are_those_that_another_library_loads(tmp_path):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=True)
    with refusing_missing("base"):
        AutoModelForCausalLM.from_pretrained(base)
    rewritten(base, lambda name: "layers.1.mlp" not in name and name)
    with pytest.raises(InputError, match="base lack 3 of"), refusing_missing("base"):
        AutoModelForCausalLM.from_pretrained(base)


def test_a_tower_may_be_missing_only_if_there_are_no_images(ranks, tmp_path, chats):
    base = rewritten(seeing.save("qwen3_5", tmp_path / "base"), lambda name: "visual" not in name and name)
    assert len(curve(ranks.start(base, chats, train__max_steps=1))) == 1
    rows = [{"messages": seeing.conversation([seeing.picture(0), "What is it?"], "Blocks.")}]
    with pytest.raises(InputError, match=r"such as `model\.visual"):
        ranks.start(base, "unused", data__source=rows)


def test_nor_may_a_teacher_lack_any(ranks, tmp_path, tiny_model):
    teacher = rewritten(tiny.save_model(tmp_path / "teacher"), lambda name: "lm_head" not in name and name)
    with pytest.raises(InputError, match="teacher lack 1 of"):
        ranks.start(
            tiny_model,
            "unused",
            data__source=[{"prompt": "Count."}],
            teacher=teacher,
            train__num_generations=2,
        )
