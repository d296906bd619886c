"""`special_tokens:` are single tokens, are learned, and are in every export."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from nbfinetune import InputError
from nbfinetune.export.merge import merge
from nbfinetune.inference.chat import chat
from tests import tiny
from tests.data.conftest import write_lines
from tests.training import curve, recipe

pytestmark = pytest.mark.slow
TAGS = ["<yes>", "<no>"]
MANY = [*TAGS, *(f"<spare{n}>" for n in range(6))]  # more than the tiny model has unused rows


@pytest.fixture
def data(tmp_path):
    return write_lines(
        tmp_path / "tags.jsonl", [{"prompt": "xo"[n % 2], "completion": TAGS[n % 2]} for n in range(8)]
    )


@pytest.mark.parametrize(
    ("tokens", "tied", "keys"),
    [
        (TAGS, False, {}),
        (MANY, False, {"compute__processes": 2}),
        (MANY, True, {}),
        (MANY, False, {"lora": False}),
    ],
    ids=["spare rows", "new rows", "tied", "full"],
)
def test_they_are_learned_through_a_resume_and_merged(ranks, tmp_path, data, tokens, tied, keys):
    model = tiny.save_model(tmp_path / "model", tie_word_embeddings=tied)
    keys = keys | {"train__max_steps": 40, "train__learning_rate": 3e-3 if "lora" in keys else 2e-2}
    asked = recipe(model, data, special_tokens=tokens, **keys)
    run = ranks.resume(ranks.train(asked, stop_after=5))
    assert set(run.rows.weight) == {2}  # the tag and the stop token
    assert [tuned for _, tuned in chat(run.folder, ["x", "o"], None, 4, [[], []])] == TAGS
    merged = merge(run.folder, None, None, None)
    tokenizer, loaded = AutoTokenizer.from_pretrained(merged), AutoModelForCausalLM.from_pretrained(merged)
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": "o"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(loaded.generate(**ids, max_new_tokens=4)[0, -2:]) == "<no><|end|>"
    rows = loaded.get_input_embeddings().weight
    before = AutoModelForCausalLM.from_pretrained(model).get_input_embeddings().weight
    assert len(rows) == (tiny.VOCABULARY if tokens == TAGS else 320)
    assert torch.equal(rows[:259], before[:259]) == ("lora" not in keys)


def test_a_base_model_gets_chatmls_tokens_and_stops_at_the_new_one(ranks, tiny_model, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"prompt": str(n), "completion": "ok"} for n in range(8)])
    keys = {"special_tokens": ["<|im_start|>", "<|im_end|>"], "chat_template": "chatml"}
    run = ranks.start(tiny_model, data, train__max_steps=40, train__learning_rate=2e-2, **keys)
    assert chat(run.folder, ["3"], None, 9, [[]])[0][1] == "ok" and set(run.rows.weight) == {3}


@pytest.mark.parametrize("task", ["classify", "prefer"])
def test_other_tasks_train_them_too(ranks, tiny_model, tmp_path, task):
    rows = (
        [{"text": tag, "label": tag[1]} for tag in TAGS]
        if task == "classify"
        else [{"prompt": "x", "chosen": TAGS[0], "rejected": TAGS[1]}]
    )
    run = ranks.start(tiny_model, write_lines(tmp_path / "a.jsonl", rows * 2), special_tokens=MANY)
    kind = AutoModelForSequenceClassification if task == "classify" else AutoModelForCausalLM
    loaded = kind.from_pretrained(merge(run.folder, None, None, None))
    assert curve(run)[6] < curve(run)[1] and len(loaded.get_input_embeddings().weight) == 320


def test_an_adapter_that_could_not_train_them_is_refused(ranks, tiny_model, data):
    with pytest.raises(InputError, match="Name both embed_tokens and lm_head"):
        ranks.start(tiny_model, data, special_tokens=TAGS, lora__modules_to_save=["lm_head"])
    with pytest.raises(InputError, match="cannot learn new tokens"):
        ranks.start(ranks.start(tiny_model, data), data, special_tokens=TAGS)
