"""LLaMA-Factory's YAML: what it becomes, what is refused, and a run of one."""

import json

import pytest

from nbfinetune import InputError, Run
from nbfinetune.recipe.load import load_recipe
from tests.training import cli, curve

YAML = """
model_name_or_path: org/model
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 4
lora_target: all
dataset: sums, talks
template: llama3
cutoff_len: 256
max_samples: 5
val_size: 0.2
output_dir: saves/here
plot_loss: true
report_to: none
per_device_train_batch_size: 2
num_train_epochs: 1.5
warmup_ratio: 0.1
resume_from_checkpoint: null
"""
OPENAI_TAGS = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
INFO = {
    "sums": {"file_name": "sums.json"},
    "talks": {
        "file_name": "talks.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "messages"},
        "tags": OPENAI_TAGS,
    },
    "prose": {"hf_hub_url": "org/prose", "subset": "en", "split": "test", "columns": {"prompt": "body"}},
    "pairs": {
        "file_name": "p.json",
        "ranking": True,
        "columns": {"prompt": "q", "chosen": "a", "rejected": "b"},
    },
    "thumbs": {
        "file_name": "t.json",
        "formatting": "sharegpt",
        "columns": {"messages": "m", "kto_tag": "up"},
    },
    "photos": {"file_name": "p.json", "formatting": "sharegpt", "columns": {"messages": "m", "images": "i"}},
    "films": {"file_name": "p.json", "formatting": "sharegpt", "columns": {"messages": "m", "videos": "v"}},
    "sampled": {"file_name": "sums.json", "num_samples": 3},
    "odd": {"file_name": "talks.jsonl", "formatting": "sharegpt", "tags": {"user_tag": "gpt"}},
}


@pytest.fixture(autouse=True)
def their_folder(tmp_path, monkeypatch, chats):
    monkeypatch.chdir(tmp_path)
    (data := tmp_path / "data").mkdir()
    (data / "dataset_info.json").write_text(json.dumps(INFO))
    sums = [{"instruction": f"Add {n} and {n}.", "input": "", "output": str(2 * n)} for n in range(9)]
    (data / "sums.json").write_text(json.dumps(sums))
    (data / "talks.jsonl").write_text(chats.read_text())
    (tmp_path / "their.yaml").write_text(YAML)
    for stage in (0, 3):
        (tmp_path / f"z{stage}.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))


def test_a_recipe_keeps_llamafactorys_defaults_and_says_what_differs(caplog):
    recipe = load_recipe("their.yaml")
    assert (recipe.model, recipe.task, recipe.chat_template) == ("org/model", "chat", None)
    assert (recipe.lora.r, recipe.lora.lora_alpha, recipe.lora.target_modules) == (4, 8, ["all-linear"])
    assert (recipe.train.learning_rate, recipe.train.max_length, recipe.data.eval) == (5e-5, 256, 0.2)
    assert [(part.source, part.columns, part.limit) for part in recipe.data.parts()] == [
        ("data/sums.json", {"prompt": "instruction", "input": "input", "completion": "output"}, 5),
        ("data/talks.jsonl", {"messages": "messages"}, 5),
    ]
    assert "the model's own chat template stands in for llama3" in caplog.text


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"finetuning_type": "full"}, {"lora": False}),
        ({"lora_target": "q_proj,v_proj"}, {"lora.target_modules": ["q_proj", "v_proj"]}),
        ({"quantization_bit": 4}, {"load_in_4bit": True}),
        ({"template": "chatml"}, {"chat_template": "chatml"}),
        ({"template": "alpaca", "chat_template": "plain"}, {"chat_template": "plain"}),
        ({"deepspeed": "z3.json"}, {"compute.deepspeed": {"zero_optimization": {"stage": 3}}}),
        ({"deepspeed": "z0.json"}, {"compute.strategy": "ddp", "compute.deepspeed": None}),
        (
            {"dataset": "photos", "image_max_pixels": 4096, "freeze_vision_tower": False},
            {
                "data.columns.image": "i",
                "data.image_folder": "data",
                "data.max_pixels": 4096,
                "lora.vision": True,
            },
        ),
        ({"warmup_steps": 7}, {"train.warmup_steps": 7, "train.warmup_ratio": 0}),
        ({"neat_packing": True, "use_galore": False}, {"train.packing": True}),
        (
            {"val_size": None, "eval_dataset": "sums"},
            {"data.eval.source": "data/sums.json", "data.eval.limit": 5},
        ),
        ({"stage": "dpo", "dataset": "pairs"}, {"task": "prefer", "data.columns.chosen": "a"}),
        (
            {"stage": "dpo", "dataset": "pairs", "pref_beta": 0.3, "pref_loss": "ipo"},
            {"train.beta": 0.3, "train.loss_type": "ipo"},
        ),
        (
            {"stage": "dpo", "dataset": "pairs", "pref_loss": "simpo", "simpo_gamma": 1},
            {"train.beta": 0.1, "train.loss_type": "simpo", "train.simpo_gamma": 1},
        ),
        (
            {"stage": "dpo", "dataset": "pairs", "pref_loss": "orpo"},
            {"train.beta": 0.1, "train.loss_type": "orpo", "train.nll_on_prompt": False},
        ),
        (
            {"stage": "kto", "dataset": "thumbs", "kto_chosen_weight": 2, "kto_rejected_weight": 3},
            {"task": "kto", "data.columns": {"messages": "m", "label": "up"}}
            | {"train.beta": 0.1, "train.desirable_weight": 2, "train.undesirable_weight": 3},
        ),
        (
            {"stage": "pt", "dataset": "prose"},
            {"task": "text", "data.columns": {"text": "body"}, "data.config": "en", "train.packing": True},
        ),
        (
            {"compute": {"gpus": 4}, "deepspeed": "z0.json", "train.max_length": 64, "lora.r": 2},
            {"compute.gpus": 4, "compute.strategy": "ddp", "train.max_length": 64, "lora.r": 2},
        ),
    ],
    ids=str,
)
def test_their_keys_and_ours_can_be_mixed(changes, expected):
    recipe = load_recipe("their.yaml", changes).model_dump()
    for dotted, value in expected.items():
        found = recipe
        for part in dotted.split("."):
            found = found[part]
        assert found == value


def test_the_settings_of_another_loss_have_no_effect_as_in_llamafactory():
    others = {"pref_loss": "simpo", "simpo_gamma": 1, "kto_chosen_weight": 2}
    assert load_recipe("their.yaml", others | {"pref_beta": 0.2}).train.passed_through == {}
    pairs = others | {"stage": "dpo", "dataset": "pairs", "pref_loss": "hinge"}
    assert load_recipe("their.yaml", pairs).train.passed_through == {"loss_type": "hinge", "beta": 0.1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stage": "ppo"}, "stage: ppo is not supported"),
        ({"use_galore": True, "train_on_prompt": True}, "use_galore: not supported.*\ntrain_on_prompt: not"),
        ({"quantization_bit": 8}, "quantization_bit: 8 is not supported"),
        ({"double_quantization": False}, "double_quantization: False is not supported"),
        ({"packing": True}, "packing: .*neat_packing"),
        ({"template": "alpaca"}, "template: alpaca .*chat_template"),
        ({"deepspeed": "z9.json"}, "deepspeed: cannot read z9.json"),
        ({"dataset_dir": "elsewhere"}, "dataset_dir: cannot read elsewhere/dataset_info.json"),
        ({"dataset": "sum"}, "does not define 'sum'. Did you mean sums"),
        ({"dataset": "films"}, "films .*columns.videos is not supported"),
        ({"dataset": "sampled"}, "`num_samples` is not supported"),
        ({"dataset": "odd"}, "tags.user_tag: 'gpt' is not supported"),
        ({"dataset": "pairs"}, "`ranking: true` and `stage: dpo` go together"),
        ({"dataset": "thumbs"}, "`columns.kto_tag` and `stage: kto` go together"),
        ({"stage": "kto"}, "`columns.kto_tag` and `stage: kto` go together"),
    ],
    ids=str,
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        load_recipe("their.yaml", changes)


def test_a_token_is_refused_and_not_repeated():
    with pytest.raises(InputError, match="hf_hub_token: not supported") as refusal:
        load_recipe("their.yaml", {"hf_hub_token": "swordfish"})
    assert "swordfish" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.usefixtures("no_mlflow")
def test_the_file_and_the_cell_train_alike(tmp_path, tiny_model):
    from tests.notebook.kernel import Kernel

    words = [f"model_name_or_path={tiny_model}", "compute.gpus=0", "--name", "file"]
    done = cli("run", "their.yaml", *words)
    assert done.returncode == 0, done.stderr
    assert "Read as a LLaMA-Factory recipe" in done.stderr
    kernel = Kernel(str(tmp_path))
    try:
        kernel.printed("%load_ext nbfinetune")
        kernel.run("%%finetune --gpus 0 --name cell" + YAML.replace("org/model", str(tiny_model)))
    finally:
        kernel.close()
    # 5 rows of each dataset, less a fifth, are 4 steps an epoch.
    assert list(curve(Run("file"))) == [1, 2, 3, 4, 5, 6]
    assert curve(Run("cell").wait()) == pytest.approx(curve(Run("file")), abs=1e-6)
