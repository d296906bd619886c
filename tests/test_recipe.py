import pytest

from nbfinetune import InputError, Recipe
from nbfinetune.plan.trainer_keys import check_trainer_keys
from nbfinetune.recipe.load import dump_yaml, load_recipe, parse_keys, parse_overrides

START = "model: org/model\ndata: chats.jsonl\n"


def read(text, *overrides):
    recipe = load_recipe(parse_keys(START + text), parse_overrides(overrides))
    check_trainer_keys(recipe)
    return recipe


def test_yaml_is_read_as_people_mean_it():
    train = read(
        "train: {learning_rate: 2e-4, eval_strategy: no, num_train_epochs: 0.5, report_to: none}"
    ).train
    assert (train.learning_rate, train.eval_strategy, train.num_train_epochs, train.report_to) == (
        2e-4,
        "no",
        0.5,
        [],
    )


def test_lora_is_on_all_linear_layers_unless_it_is_false():
    assert read("").lora.target_modules == ["all-linear"]
    assert read("lora: true").lora == read("lora:").lora == read("").lora
    assert read("lora: false").lora is False
    assert read("lora: {target_modules: 'q_proj, v_proj'}").lora.target_modules == ["q_proj", "v_proj"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("engin: fast", "engin: unknown key. Did you mean engine?"),
        ("lora: {rank: 8}", "lora.rank: unknown key. Did you mean r?"),
        ("learning_rate: 1e-4", "Did you mean train.learning_rate?"),
        ("train: {learning_rat: 1e-4}", "train.learning_rat: unknown key. Did you mean learning_rate?"),
        ("train: {adam_beta_2: 0.9}", "Did you mean adam_beta2?"),
        ("train: {load_in_4bit: true}", "Did you mean load_in_4bit?"),
        ("train: {lr: 1e-4}", "Did you mean learning_rate?"),
        ("engine: quick", "engine: must be 'auto', 'fast', 'unsloth' or 'trl', not 'quick'."),
        ("lora: {r: 0}", "lora.r: must be greater than or equal to 1, not 0."),
        ("lora: {r: true}", "lora.r: must be a number"),
        ("train: {learning_rate: .nan}", "train.learning_rate: must be a finite number"),
        ("train: {optim: adam}", "'adamw_8bit'"),
        ("compute: {gpus: [0, 0]}", "compute.gpus: lists a GPU twice"),
        ("train: {output_dir: out}", "`output_dir` cannot be set"),
        ("train: {warmup_steps: 1, warmup_ratio: 0.1}", "not both"),
        ("lora: false\nload_in_4bit: true", "4-bit weights cannot be trained"),
        ("lora: false\ntrain: {fp8: true}", "train.fp8 needs LoRA"),
        ("load_in_4bit: true\ntrain: {fp8: true}", "train.fp8 needs LoRA with no load_in_4bit"),
        ("model: again", "line 3: not valid YAML: found duplicate key"),
        ("train:\n\tseed: 1", "Indent with spaces"),
        ("engine:\xa0fast\nlora: false", "no-break spaces"),
        ("```", "Remove the lines with ```"),
        ("lora: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_fault_names_its_key_and_the_fix(text, message):
    with pytest.raises(InputError) as error:
        read(text)
    assert message in str(error.value)


def test_a_token_in_a_recipe_is_refused_and_not_repeated():
    with pytest.raises(InputError, match="hub_token") as error:
        read("train: {hub_token: planted-secret}")
    assert "planted-secret" not in str(error.value)


def test_aliases_that_expand_without_end_are_refused():
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    for text in ("a0: &a0 [x]\n" + "\n".join(levels), "a: &a [*a]"):
        with pytest.raises(InputError, match="aliases"):
            parse_keys(text)


def test_the_trainers_own_keys_pass_through():
    assert read("train: {adam_beta2: 0.95}").train.passed_through == {"adam_beta2": 0.95}


def test_overrides_reach_into_sections_that_were_short_or_missing():
    recipe = read(
        "lora: false", "data.eval=0.1", "lora.r=8", "compute.gpus=[0, 2]", "train.learning_rate=1e-3"
    )
    assert (recipe.data.source, recipe.data.eval, recipe.lora.r) == ("chats.jsonl", 0.1, 8)
    assert (recipe.compute.gpus, recipe.train.learning_rate) == ([0, 2], 1e-3)


@pytest.mark.parametrize("text", ["{title} {body}", "Q: {question}", "{title}", "a # b"])
def test_an_override_that_is_a_format_string_stays_text(text):
    assert parse_overrides([f"key={text}"]) == {"key": text}


@pytest.mark.parametrize("given", ["8GiB", "8 GiB", 8, 8 * 2**30])
def test_a_memory_cap_is_a_size(given):
    assert Recipe(model="m", data="d", compute={"max_memory": given}).compute.max_memory == 8 * 2**30


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_survives_being_written_and_read(tmp_path, encoding):
    recipe = read("lora: {use_dora: true}\ntrain: {eval_strategy: no, learning_rate: 1e-7}\nrevision: '1.10'")
    text = dump_yaml(recipe.model_dump(mode="json", exclude_unset=True))
    (tmp_path / "recipe.yaml").write_text(text, encoding=encoding, newline="\r\n")
    assert load_recipe(tmp_path / "recipe.yaml") == recipe
