import pandas
import pytest

from nbfinetune import InputError, Panel, Recipe, Run
from nbfinetune.notebook.form import Form
from nbfinetune.notebook.values import with_values
from nbfinetune.recipe.load import load_recipe, parse_keys

RECIPE = {
    "model": "org/model",
    "load_in_4bit": True,
    "data": {"source": ["a.jsonl", "b.jsonl"], "columns": {"prompt": "$$q"}, "eval": {"split": "test"}},
    "lora": {"r": 8, "use_dora": True},
    "train": {"learning_rate": 1e-5, "adam_beta1": 0.8},
    "compute": {"gpus": 0, "processes": 2},
}


def field(form, label):
    return next(widget for widget in form.training if widget.description == label)


def recipe_of(cell, namespace):
    return load_recipe(with_values(parse_keys(cell.partition("\n")[2]), namespace))


@pytest.mark.parametrize("given", [RECIPE, Recipe(**RECIPE)])
def test_a_recipe_comes_through_the_panel_and_its_cell_unchanged(given):
    panel = Panel(given)
    assert panel.recipe == recipe_of(panel._form.cell(), {}) == Recipe(**RECIPE)
    assert panel.run is None


def test_fields_write_their_keys_and_an_emptied_field_takes_its_key_away():
    form = Form(RECIPE, {})
    form.rank.value, field(form, "Steps").value, field(form, "Learning rate").value = "32", "7", ""
    form.method.value, form.name.value = "LoRA", "my-run"
    recipe = recipe_of(form.cell(), {})
    assert (recipe.lora.r, recipe.train.max_steps, recipe.train.learning_rate) == (32, 7, None)
    assert recipe.lora.use_dora and not recipe.load_in_4bit
    assert form.cell().startswith("%%finetune run --name my-run\n")


def test_a_look_at_the_full_fine_tune_keeps_the_lora_settings():
    form = Form(RECIPE, {})
    form.method.value = "Full fine-tune"
    assert load_recipe(form.resolved_keys()).lora is False and form.rank.disabled
    form.method.value = "QLoRA (4-bit)"
    assert load_recipe(form.resolved_keys()) == Recipe(**RECIPE)


def test_the_data_at_hand_is_offered_and_a_variable_appears_by_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sets").mkdir()
    for name in ("a.csv", "sets/b.jsonl", "photo.png"):
        (tmp_path / name).touch()
    namespace = {"frame": pandas.DataFrame({"text": ["x"]}), "rows": [{"text": "x"}], "n": 3, "_": [{}]}
    form = Form({"data": namespace["rows"]}, namespace)
    assert form.data.options == ("$frame", "$rows", "a.csv", "sets/b.jsonl")
    assert "data: $rows\n" in form.cell()
    form.data.value = "$frame"
    assert load_recipe(form.resolved_keys()).data.source is namespace["frame"]


def test_only_the_gpus_that_are_there_are_offered(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert Form(None, {}).gpus.options == {"0 (CPU)": 0}


def test_start_shows_what_is_wrong_as_text_and_starts_nothing(home):
    panel = Panel()
    with pytest.raises(InputError, match="Choose a dataset"):
        _ = panel.recipe
    panel._form.data.value, panel._form.rank.value = "chats.jsonl", "<b>"
    panel._start.click()
    beside = panel._form.fields["lora.r"].box.children[1].value
    assert "must be" in beside and "<b>" not in beside and not panel._message.value
    assert panel.run is None and not list(home.glob("runs/*"))


@pytest.mark.slow
def test_stop_stops_the_run_that_start_started(tiny_model, chats, no_mlflow):
    panel = Panel({"model": tiny_model, "data": chats, "train": {"max_steps": 100_000}})
    panel._start.click()
    panel._start.click()  # a double click starts one run
    assert [path.name for path in panel.run.folder.parent.iterdir()] == [panel.run.name]
    panel._view._answer(None, {"action": "stop"}, [])
    assert Run(panel.run.name).wait().status == "stopped"


def test_a_cell_comes_through_the_panel_with_its_options_sweep_and_samples():
    body = 'model: a/b\ndata: $rows\nsamples: ["Two\\nlines"]\nsweep: {lora.r: [4, 8]}\nengine: trl\n'
    namespace = {"rows": [{"text": "x"}]}
    form = Form(f"%%finetune grid --processes 2 --name mine --wait\n{body}", namespace)
    assert form.cell().startswith("%%finetune grid --name mine --wait\n")
    assert form.fields["engine"].control.label == "trl" and form.fields["train.optim"].control.label
    expected = recipe_of(f"\n{body}compute: {{gpus: 0, processes: 2}}", namespace)
    assert recipe_of(form.cell(), namespace) == expected
    form.samples.value = "One\n\nTwo"
    assert "samples:\n- One\n- Two\n" in form.cell()


def test_a_wrong_field_that_is_folded_away_is_shown():
    panel = Panel({"data": "chats.jsonl"})
    panel._form.sweep.value = "{lora.rank: [8]}"
    assert "Did you mean r?" in panel._form.fields["sweep"].error and panel._folds[2].button.value
