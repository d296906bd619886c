"""Training on images, against each family's own processor and the stock model on rows run alone."""

import os
import re

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

from nbfinetune import InputError, RunError
from nbfinetune.data.store.rows import IGNORED, open_rows
from nbfinetune.export.merge import merge
from nbfinetune.inference.generator import greedy
from nbfinetune.model.pixels import Pixels
from nbfinetune.model.vision import FeatureCache, Vision
from nbfinetune.plan.plan import Plan
from nbfinetune.processor import load_processor
from nbfinetune.recipe.load import load_recipe
from nbfinetune.runs.folder import RunFolder
from tests import seeing
from tests.seeing import CONVERSATIONS, conversation, images_in, picture
from tests.train import grpo
from tests.training import HAS_DEEPSPEED, curve, notes, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]
RATE = 0.1


def recipe(model, rows=None, ranks=1, **overrides):
    """Each step takes all four rows, and subtracts RATE times their gradient."""
    train = {"max_steps": 2, "learning_rate": RATE, "optim": "sgd", "lr_scheduler_type": "constant"}
    train |= {"warmup_steps": 0, "max_grad_norm": 0, "per_device_train_batch_size": 4 // ranks}
    keys = {"model": model, "data": {"source": rows or [{"messages": each} for each in CONVERSATIONS]}}
    keys |= {"train": train, "compute": {"gpus": 0, "processes": ranks}}
    return load_recipe(keys, {key.replace("__", "."): value for key, value in overrides.items()})


def stock_inputs(model, messages, **options):
    processor = load_processor(model)
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, **options)
    images = [images_in(messages)] if images_in(messages) else None
    return processor(images=images, text=[text], add_special_tokens=False, return_tensors="pt")


def stock_loss(model, run):
    """The mean over the trained tokens, with each row alone."""
    stored, total, count = open_rows(run.folder / "data/train.arrow", "chat"), 0, 0
    for number, messages in enumerate(CONVERSATIONS):
        row, inputs = stored[number], stock_inputs(run.recipe.model, messages)
        ids = inputs["input_ids"][0]
        assert row["input_ids"].tolist() == ids[: len(row["input_ids"])].tolist()
        assert len(ids) - len(row["input_ids"]) <= 1  # the line end after the last turn
        (trained,) = np.nonzero(row["labels"] != IGNORED)
        logits = model(**inputs, use_cache=False).logits[0]
        total += torch.nn.functional.cross_entropy(logits[trained - 1], ids[trained], reduction="sum")
        count += len(trained)
    return total / count


def assert_steps_as_the_stock_model(ranks, settings):
    """The second step's, since a new adapter has no gradient in its A."""
    first = ranks.train(load_recipe(settings, {"train.max_steps": 1}))
    base = AutoModelForImageTextToText.from_pretrained(settings.model, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, first.output, is_trainable=True)
    (loss := stock_loss(model, first)).backward()
    run = ranks.resume(ranks.train(settings, stop_after=1))
    assert curve(run)[2] == pytest.approx(loss.item(), abs=1e-5)
    after = weights(run.output)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            gradient = (weight.detach() - torch.tensor(after[name.replace(".default", "")])) / RATE
            torch.testing.assert_close(gradient, weight.grad, atol=1e-5, rtol=1e-4, msg=name)
    return run


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_ids_loss_and_gradients_are_the_stock_models(ranks, model_of, family, count):
    engine = {} if family == "llava" else {"engine": "fast"}
    run = assert_steps_as_the_stock_model(ranks, recipe(model_of(family), ranks=count, **engine))
    assert Plan.of(RunFolder(run.folder)).engine == engine.get("engine", "trl")
    assert "falling back" not in notes(run).lower()
    assert all("language_model" in name or "text_model" in name for name in weights(run.output))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_the_padded_engine_agrees(ranks, model_of, family):
    assert_steps_as_the_stock_model(ranks, recipe(model_of(family), engine="trl"))


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma3", "gemma4", "llava"])
def test_lora_vision_trains_the_encoder_and_merges(ranks, model_of, family):
    run = assert_steps_as_the_stock_model(ranks, recipe(model_of(family), lora__vision=True))
    own = [array for name, array in weights(run.output).items() if re.search("vis.*lora_B", name)]
    assert own and all(array.any() for array in own)
    base = AutoModelForImageTextToText.from_pretrained(model_of(family), dtype=torch.float32)
    merged = AutoModelForImageTextToText.from_pretrained(merge(str(run.folder), None, None, None))
    torch.testing.assert_close(
        stock_loss(merged, run),
        stock_loss(PeftModel.from_pretrained(base, run.output), run),
        atol=1e-5,
        rtol=0,
    )


@pytest.mark.parametrize(
    ("strategy", "vision"), [("ddp", True), ("fsdp", False), ("fsdp", True), ("zero3", True)]
)
def test_a_rank_with_no_image_keeps_in_step(ranks, model_of, strategy, vision):
    if strategy == "zero3" and not (HAS_DEEPSPEED or os.environ.get("CI")):
        pytest.skip("needs the deepspeed extra")
    rows = [{"messages": conversation([picture(0), "What?"], "It.")}]
    rows += [{"messages": conversation(f"Say {n}.", f"{n}.")} for n in range(3)]
    adam = {"train__optim": "adamw_torch", "train__learning_rate": 1e-3, "train__max_steps": 3}
    settings = recipe(model_of("idefics3"), rows, lora__vision=vision, **adam)
    shared = {"compute.processes": 2, "compute.strategy": strategy, "train.per_device_train_batch_size": 2}
    alone, together = ranks.train(settings), ranks.train(load_recipe(settings, shared))
    assert curve(together) == pytest.approx(curve(alone), abs=1e-4)


def test_a_frozen_encoder_sees_each_image_once_and_a_changed_image_stops_a_resume(
    ranks, model_of, monkeypatch
):
    seen, pixels = [], Pixels.of
    monkeypatch.setattr(Pixels, "of", lambda self, names: seen.extend(names) or pixels(self, names))
    monkeypatch.setattr("nbfinetune.model.vision._RECENT_BYTES", 0)
    run = ranks.train(recipe(model_of("gemma3"), train__max_steps=4))
    assert len(seen) == 5 and not (run.folder / "features").exists()
    run = ranks.train(recipe(model_of("gemma3"), lora__vision=True), stop_after=1)
    (stored := next((run.folder / "data/images").iterdir())).unlink()
    picture(9).save(stored, "PNG")
    with pytest.raises(RunError, match="has been changed or removed"):
        ranks.resume(run)


def test_lora_vision_needs_images(ranks, model_of, chats):
    with pytest.raises(InputError, match=r"lora\.vision: the data has no images"):
        ranks.prepare(recipe(model_of("gemma3"), str(chats), lora__vision=True))


@pytest.mark.parametrize("kind", ["sigmoid", "orpo", "kto"])
def test_preferences_with_images_train_alike_on_both_engines(ranks, model_of, kind):
    asked = [{"image": picture(n) if n else None, "prompt": f"Which {n}?"} for n in range(4)]
    rows = [
        row
        | (
            {"completion": "This.", "label": n % 2 == 0}
            if kind == "kto"
            else {"chosen": "A.", "rejected": "No."}
        )
        for n, row in enumerate(asked)
    ]
    keys = {"task": "kto"} if kind == "kto" else {"train__loss_type": kind}
    fast, padded, other = (
        curve(ranks.train(recipe(model_of("qwen3_vl"), data, engine=engine, **keys)))
        for engine, data in [
            ("fast", rows),
            ("trl", rows),
            ("fast", [row | {"image": picture(7)} for row in rows]),
        ]
    )
    assert fast == pytest.approx(padded, abs=1e-4) and abs(fast[2] - other[2]) > 1e-3


@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_the_generator_answers_as_generate_does(model_of, family):
    model = AutoModelForImageTextToText.from_pretrained(folder := model_of(family), dtype=torch.float32)
    prompts = [each[:-1] for each in CONVERSATIONS] + [conversation([picture(8), "What is it?"])]
    inputs = [stock_inputs(folder, each, add_generation_prompt=True) for each in prompts]
    options = {"do_sample": False, "max_new_tokens": 6, "eos_token_id": None}
    options["suppress_tokens"] = [model.config.image_token_id]
    expected = [model.generate(**each, **options)[0, -6:].tolist() for each in inputs]
    named = {str(id(image)): image for each in prompts for image in images_in(each)}
    names = [[str(id(image)) for image in images_in(each)] for each in prompts]
    vision, ids = (
        Vision.of(model, folder, named.get, FeatureCache()),
        [e["input_ids"][0].tolist() for e in inputs],
    )
    assert greedy(model, ids, [], 6, vision=vision, images=names) == expected


@pytest.mark.parametrize(("family", "count"), [("qwen3_5", 1), ("gemma4", 2), ("llava", 1)])
def test_grpo_trains_on_what_was_sampled_with_the_images(ranks, model_of, family, count):
    rows = [{"question": "Name it.", "image": picture(n) if n else None} for n in range(4)]
    run = ranks.train(grpo.recipe(model_of(family), data__source=rows, compute__processes=count))
    assert run.status == "finished" and max(curve(run, "sampling/gap").values()) < 1e-4
    shown = [
        group for path in run.folder.glob("attempts/*/rollouts*") for group in path.read_text().splitlines()
    ]
    assert any("data:image/jpeg" in group for group in shown)
