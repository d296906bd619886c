"""What the data layer promises of a trained model, on tiny ones."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline

from nbfinetune.plan.plan import Plan
from nbfinetune.runs.folder import RunFolder
from nbfinetune.train.objectives.classify import macro_f1
from tests import tiny
from tests.training import notes

LETTERS = {"early": "abc", "middle": "klm", "late": "xyz"}


def labelled_rows(count=90):
    draw = random.Random(0)
    labels = draw.choices(list(LETTERS), k=count)
    return [
        {"text": "".join(draw.choices(LETTERS[label], k=draw.randint(4, 12))), "label": label}
        for label in labels
    ]


def save_encoder(folder):
    """Without the pooler, as a model that was pretrained on masked words comes."""
    tiny.save_model(folder)
    (folder / "generation_config.json").unlink()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("bert", vocab_size=tiny.VOCABULARY, initializer_range=0.2, **sizes)
    AutoModel.from_config(config, add_pooling_layer=False).save_pretrained(folder)
    return folder


def test_macro_f1_is_the_mean_over_the_labels_that_occur():
    found = macro_f1(true=np.array([3, 1, 0]), predicted=np.array([4, 0, 0]), right=np.array([3, 0, 0]))
    assert found == pytest.approx((6 / 7 + 0) / 2)


@pytest.mark.slow
def test_a_classifier_with_no_eval_data_shows_its_accuracy_on_the_training_rows(ranks, no_mlflow, tiny_model):
    """With no update, and every row in each step, that is the accuracy which an evaluation finds."""
    rows = labelled_rows(25)
    train = {"max_steps": 1, "learning_rate": 1e-30, "per_device_train_batch_size": 2}
    train |= {"gradient_accumulation_steps": 7}
    recipe = {"model": tiny_model, "data": rows, "train": train, "compute": {"gpus": 0, "processes": 2}}
    run = ranks.train(recipe)
    expected = run.evaluate(rows).scores["tuned"]["accuracy"]
    assert list(run.metrics.accuracy) == [pytest.approx(expected)] and 0 < expected < 1
    assert "No rows are held out" in notes(run)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lora", "processes"), [("decoder", False, 2), ("encoder", True, 1)])
def test_a_classifier_learns_and_its_export_names_the_labels(
    ranks, no_mlflow, tiny_model, tmp_path, kind, lora, processes
):
    model = tiny_model if kind == "decoder" else save_encoder(tmp_path / "encoder")
    run = ranks.train(
        {
            "model": model,
            "data": {"source": labelled_rows(), "eval": 17},
            "lora": lora,
            "train": {"max_steps": 40, "learning_rate": 5e-3 if lora else 2e-3, "eval_steps": 40},
            "compute": {"gpus": 0, "processes": processes},
        }
    )
    last = run.metrics.dropna(subset="eval_accuracy").iloc[-1]
    assert min(last.eval_accuracy, last.eval_macro_f1) > 0.9
    assert last.eval_confusion["labels"] == sorted(LETTERS)
    assert np.sum(last.eval_confusion["counts"]) == 17
    assert np.trace(last.eval_confusion["counts"]) == round(17 * last.eval_accuracy)
    classify = pipeline("text-classification", str(run.merge()), device="cpu")
    assert [found["label"] for found in classify(["abcabcab", "klmklmkl", "xyzxyzxy"])] == list(LETTERS)
    scores = run.evaluate().scores["tuned"]
    assert list(scores) == pytest.approx([last.eval_loss, last.eval_accuracy, last.eval_macro_f1], abs=1e-4)
    with run.serve(run.register("letters", adapter=lora)) as server:
        served = server.predict({"inputs": ["abcabcab", "klmklmkl", "xyzxyzxy"]})["predictions"]
    assert [found["label"] for found in served] == list(LETTERS)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_a_base_model_learns_to_stop_at_a_token_that_was_never_trained(ranks, no_mlflow, tmp_path, tied):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=tied)
    model = tiny.build_model(tie_word_embeddings=tied)
    with torch.no_grad():
        # The stop token is 2. With the head frozen, the first of three equal rows would always win.
        model.lm_head.weight[:3] = model.lm_head.weight[3:].mean(0)
    model.save_pretrained(base)
    rows = [{"prompt": f"Say {number}", "completion": "ok"} for number in range(16)]
    train = {"max_steps": 40, "learning_rate": 1e-2}
    run = ranks.train({"model": base, "data": rows, "train": train, "compute": {"gpus": 0}})
    merged = run.merge()
    assert Plan.of(RunFolder(run.folder)).trained_token_ids == [2]
    tokenizer = AutoTokenizer.from_pretrained(merged)
    question = [{"role": "user", "content": "Say 3"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(merged).generate(
        **prompt, max_new_tokens=9, do_sample=False
    )
    assert tokenizer.decode(output[0, prompt["input_ids"].shape[1] :]) == "ok<|end|>"
