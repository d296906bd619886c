"""A GRPO recipe before any run: its keys, its refusals, its estimate, and what goes to another host."""

import pytest

from nbfinetune import InputError, Panel, Recipe, estimate
from nbfinetune.launch.ssh.uploads import with_uploads
from nbfinetune.notebook.values import with_names, with_values
from nbfinetune.plan.decide import check_before_launch
from nbfinetune.recipe.freeze import freeze
from nbfinetune.recipe.grpo import prompts_per_step
from nbfinetune.recipe.load import load_recipe
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.rollouts import all_rollouts, rollouts_at
from nbfinetune.runs.step_files import append_line
from tests.train.grpo import ROWS, letters, recipe


def test_a_reward_implies_the_task_and_its_weights_become_trls_key():
    cell, namespace = (
        {"model": "a/b", "data": "c/d", "reward": {"$letters": 2, "$len": 0.5}},
        {"letters": letters, "len": len},
    )
    keys = with_values(cell, namespace)
    assert with_names(keys, namespace, {}) == cell
    loaded = load_recipe(Recipe(**keys), {"train.beta": 0.1})
    assert (loaded.task, loaded.reward) == ("grpo", [letters, len])
    assert loaded.train.passed_through == {"reward_weights": [2, 0.5], "beta": 0.1}


def test_the_batch_size_counts_completions_and_by_default_a_step_has_8_prompts():
    assert prompts_per_step(Recipe(model="a/b", data="c/d", reward=letters).train, ranks=2) == 8
    assert prompts_per_step(recipe("a/b", train__gradient_accumulation_steps=2).train, ranks=2) == 12


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"reward": "correct"}, r"reward: must name a function.*Did you mean \$correct"),
        ({"reward": None, "task": "grpo"}, "needs something to learn from"),
        ({"task": "chat"}, "`reward` is for `task: grpo`"),
        ({"train__top_p": 0.9}, "train.top_p: remove it, since it would bias"),
        ({"train__temperature": 0}, "train.temperature: must be greater than 0"),
        ({"train__num_generations": 1}, "must be 2 or more"),
        ({"train__num_generations": 5}, "12 completions.*no multiple of num_generations"),
        ({"train__num_generation": 4}, "Did you mean num_generations"),
        ({"train__reward_weights": [1, 2]}, "2 weights for 1 reward"),
        ({"train__loss_type": "sapo"}, "train.loss_type: must be 'dapo'"),
        ({"lora__lora_dropout": 0.1}, "the very model that it samples from"),
        ({"compute__strategy": "zero3"}, "zero3 cannot sample"),
        ({"teacher": "no such model"}, "teacher: 'no such model' is not a folder"),
    ],
)
def test_a_mistake_is_refused_before_launch(keys, message):
    with pytest.raises(InputError, match=message):
        check_before_launch(recipe("a/b", **keys))


def test_the_estimate_counts_the_completions_and_the_teacher(tiny_model):
    def host(**keys):
        return estimate(recipe(tiny_model, **keys), read_data=False)._fit.memory

    many = host(train__max_completion_length=744, train__per_device_train_batch_size=64)
    assert many.activations == 64 * (2 * 64 * 4 * 1000 + 16 * 264) > many.least_activations
    assert (
        host(teacher=tiny_model).weights - host().weights
        == 4 * estimate(recipe(tiny_model), read_data=False).parameters
    )


def test_functions_and_a_teachers_folder_are_sent_to_the_host(tiny_model, tmp_path):
    frozen = freeze(recipe("a/b", teacher=tiny_model, tools=letters, compute__host="far"), tmp_path)
    keys, files = with_uploads(frozen, "/up")
    assert keys["teacher"] == f"/up{tiny_model}" and tiny_model / "config.json" in files
    for key in ("reward", "tools"):
        assert keys[key] == [f"/up{getattr(frozen, key)[0]}"] and getattr(frozen, key)[0] in map(str, files)
    assert load_recipe(keys).task == "grpo"


def test_the_panel_shows_and_edits_several_rewards():
    panel = Panel({"model": "a/b", "data": ROWS, "reward": {letters: 2, len: 1}})
    form = panel._form
    first, second = (part.partition(":")[0] for part in form.reward.value.split(", "))
    assert panel.recipe.train.passed_through == {"reward_weights": [2, 1]}
    form.reward.value = f"{second}, {first}"
    assert panel.recipe.reward == [len, letters] and panel.recipe.task == "grpo"
    form.task.value = "chat"
    assert (panel.recipe.reward, form.reward.value) == ([], "")


def test_a_later_attempt_replaces_the_rollouts_past_its_checkpoint():
    folder = RunFolder.create("run")

    def groups(text):
        return [
            {
                "prompt": '{"step": 2, "groups"',
                "completions": [{"completion": text, "reward": r} for r in (None, -1, 2)],
            }
        ]

    for number, steps in ((1, (1, 2, 3, 21)), (2, (2,))):
        folder.attempt(number).path.mkdir(parents=True)
        for step in steps:
            append_line(folder.attempt(number).rollouts, step, groups=groups(f"{number}.{step}"))
    with folder.attempt(2).rollouts.open("a") as file:
        file.write('{"step": 3, "groups": [')
    assert all_rollouts(folder) == {1: groups("1.1"), 2: groups("2.2")}
    assert [(one["completion"], one["reward"]) for one in rollouts_at(folder, 2)[0]["completions"]] == [
        ("2.2", 2),
        ("2.2", -1),
        ("2.2", None),
    ]
    assert rollouts_at(folder, 4) == []
