"""Axolotl's YAML: what it becomes, what is refused, and a run of one."""

import re

import pytest
import yaml

from nbfinetune import InputError, Run
from nbfinetune.recipe.load import load_recipe
from tests.data.conftest import write_lines
from tests.training import cli, curve

YAML = """
base_model: org/model
model_type: AutoModelForCausalLM
load_in_8bit: false
datasets:
  - path: sums.jsonl
    ds_type: json
    type: alpaca
val_set_size: 0.25
output_dir: ./out
adapter: lora
lora_model_dir:
lora_r: 4
lora_alpha: 8
lora_target_linear: true
sequence_len: 300
micro_batch_size: 2
gradient_accumulation_steps: 1
num_epochs: 2
optimizer: adamw_torch
learning_rate: 1e-3
bf16: auto
flash_attention: true
evals_per_epoch: 3
wandb_project:
special_tokens:
  pad_token: "<|pad|>"
"""


@pytest.fixture(autouse=True)
def their_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"instruction": "Add one.", "input": str(n), "output": str(n + 1)} for n in range(8)]
    write_lines(tmp_path / "sums.jsonl", rows)


def read(**changes):
    return load_recipe(yaml.safe_load(YAML) | changes)


def test_it_becomes_the_same_recipe():
    recipe = read()
    assert (recipe.model, recipe.chat_template, recipe.data.eval) == ("org/model", "alpaca", 0.25)
    assert (recipe.lora.r, recipe.lora.lora_alpha, recipe.special_tokens.pad_token) == (4, 8, "<|pad|>")
    train = recipe.train
    assert (train.max_length, train.per_device_train_batch_size, train.learning_rate) == (300, 2, 1e-3)
    assert (train.lr_scheduler_type, train.warmup_ratio, train.eval_steps) == ("cosine", 0.03, 1 / 6)


def test_a_number_or_a_flag_in_quotes_means_the_same():
    assert read(evals_per_epoch="3", num_epochs="2", val_set_size="0.25", load_in_4bit="false") == read()


def test_each_method_maps_to_ours_and_our_own_keys_win():
    assert read(adapter=None).lora is False and read(adapter="qlora").load_in_4bit
    assert not read(val_set_size=0).data.eval and not read(val_set_size=None).data.eval
    assert read(fsdp=["full_shard"]).compute.strategy == "fsdp"
    assert read(train={"learning_rate": 0.5}).train.learning_rate == 0.5
    pairs = [{"path": "org/pairs", "type": "chat_template.default", "field_messages": "talk"}]
    recipe = read(rl="simpo", rl_beta=2, datasets=pairs)
    assert (recipe.task, recipe.train.loss_type) == ("prefer", "simpo")
    assert recipe.data.columns == {"messages": "talk", "chosen": "chosen", "rejected": "rejected"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"load_in_8bit": True}, "load_in_8bit: not supported. Remove it to keep"),
        ({"train_on_inputs": True}, "train_on_inputs: not supported"),
        ({"relora_steps": 9}, "relora_steps: not supported"),
        ({"evals_per_epoch": "often"}, "evals_per_epoch: .* valid integer"),
        ({"rl": "gdpo"}, "rl: gdpo is not supported"),
        ({"optimizer": "muon"}, "optimizer: muon is not supported"),
        ({"datasets": [{"path": "a", "type": "oasst"}]}, r"datasets\[0\].type: oasst"),
        (
            {"datasets": [{"path": "a", "type": "chat_template", "roles_to_train": ["user"]}]},
            "roles_to_train",
        ),
        ({"datasets": "a.jsonl"}, "datasets: must be a list"),
        ({"fsdp_config": {"fsdp_offload_params": True}}, "fsdp_offload_params: not supported"),
        ({"adapter": "qlora", "fsdp": ["full_shard"]}, "4 bits are not sharded"),
        ({"plugins": ["my.Plugin"]}, "plugins: my.Plugin"),
        ({"lora_target_linear": False}, "list the layers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        read(**changes)


def test_a_refusal_does_not_show_the_value():
    with pytest.raises(InputError, match="hub_token") as refusal:
        read(hub_token="very secret")
    assert "secret" not in str(refusal.value)


@pytest.mark.slow
def test_a_file_runs_as_it_is(tmp_path, tiny_model, no_mlflow):
    (tmp_path / "theirs.yml").write_text(YAML.replace("org/model", str(tiny_model)))
    done = cli("run", "theirs.yml", "--name", "theirs")
    assert done.returncode == 0 and "Read as an Axolotl recipe" in done.stderr, done.stderr
    run = Run("theirs")
    assert list(curve(run, "eval_loss")) == list(range(7)) and len(set(run.rows.line)) == 6
    shown = "".join(run.inspect(0).tokens.text)
    assert re.search(r"### Instruction:\nAdd one.\n\n### Input:\n\d\n\n### Response:\n\d<\|end\|>$", shown)
