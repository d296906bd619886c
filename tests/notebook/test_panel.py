import json
import threading

import ipywidgets
import pandas
import pytest

from nbfinetune import InputError, Panel, Recipe, Run
from nbfinetune.notebook.panel.form import Form
from nbfinetune.notebook.values import with_values
from nbfinetune.recipe.load import load_recipe, parse_keys
from tests.test_nvidia import Device, machine  # noqa: F401
from tests.training import wait_until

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


def test_gpus_and_qlora_are_chosen_from_what_the_machine_has(machine):  # noqa: F811
    machine(Device("GPU-a"), Device("GPU-b"))
    panel = Panel({"data": "chats.jsonl"})
    form = panel._form
    assert form.gpus.options == {"0 (CPU)": 0, "1 × GPU": 1, "2 × GPU": 2}
    assert (panel.recipe.compute.gpus, panel.recipe.model) == (1, "Qwen/Qwen3-4B-Instruct-2507")
    form.gpus.label, form.method.value = "2 × GPU", "QLoRA (4-bit)"
    assert panel.recipe == recipe_of(form.cell(), {}) and form.processes.disabled
    assert (panel.recipe.compute.gpus, panel.recipe.load_in_4bit, bool(panel.recipe.lora)) == (2, True, True)
    form.gpus.label, form.processes.value = "0 (CPU)", "3"
    assert (panel.recipe.compute.gpus, panel.recipe.compute.processes) == (0, 3)


@pytest.mark.slow
def test_a_broken_driver_is_named_beside_the_gpus_and_nothing_trains_on_the_cpu(machine, tiny_model, chats):  # noqa: F811
    machine(init="LIB_RM_VERSION_MISMATCH")
    panel = Panel({"model": tiny_model, "data": chats})
    panel._start.click()
    assert "cannot be used" in panel._form.fields["compute.gpus"].error and panel.run is None


def saved_widget_state():
    return json.dumps(ipywidgets.Widget.get_manager_state(), default=str)


@pytest.mark.parametrize(
    "sweep",
    [
        "{compute.env.KEY: [first-secret, second-secret], lora.r: [4, 8]}",
        "{compute.setup: [export A=first-secret, export A=second-secret], lora.r: [4, 8]}",
        "{compute: [{env: {KEY: first-secret}}, {env: {KEY: second-secret}}], lora.r: [4, 8]}",
    ],
)
def test_a_sweep_over_the_environment_is_used_and_never_saved(sweep):
    panel = Panel({"data": "chats.jsonl"})
    form = panel._form
    for text in (sweep[:-3], sweep):  # with a mistake, and then mended
        form.sweep.value = text
        assert "first-secret" in form.cell() and "-secret" not in saved_widget_state()
    form.sweep.value = form.sweep.value.replace("[4, 8]", "[2]")
    assert panel.recipe.sweep == parse_keys(sweep.replace("[4, 8]", "[2]"))
    Panel(form.cell())
    assert "***" in form.cell(secrets=False)
    with pytest.raises(InputError, match="sweep"):  # the mask is never taken for a value
        Panel(form.cell(secrets=False))._checked()
    assert "-secret" not in saved_widget_state() + json.dumps(panel._saved.metadata(None))


def preview_of(panel):
    """Clicks, and waits until the preview's thread has ended."""
    before = set(threading.enumerate())
    panel._preview.click()
    return lambda: wait_until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.slow
def test_a_preview_goes_when_it_is_no_longer_of_the_forms_data(tiny_model, chats):
    panel = Panel({"model": tiny_model, "data": chats})
    preview_of(panel)()
    panel._form.rank.value = "4"
    assert "22 to train on" in panel._examples.value
    field(panel._form, "Eval data").value = "4"
    assert not panel._examples.value
    ended = preview_of(panel)
    panel._form.data.value = "other.jsonl"
    ended()
    assert not panel._examples.value


@pytest.mark.slow
def test_unmapped_columns_start_no_run_and_their_error_goes_with_its_fix(kernel, home, tiny_model):
    kernel.printed(
        "rows = [{'asked': 'Hello', 'said': 'Hi'}] * 4\n"
        f"panel = nbfinetune.Panel({{'model': '{tiny_model}', 'data': rows, 'train': {{'max_steps': 1}}}})\n"
        "form, errors = panel._form, lambda: [f.error for f in panel._form.fields.values() if f.error]"
    )
    said = kernel.printed("panel._start.click(); print(*errors(), panel._message.value)")
    assert said.startswith("$rows, row 1: its columns") and "choose a Prompt and a Completion column" in said
    assert "`" not in said and not list(home.glob("runs/*"))
    assert kernel.printed("print(panel._folds[1].button.value)") == "True"

    # While a preview is still finding the same error.
    kernel.printed(
        "import threading\nbefore = set(threading.enumerate())\npanel._preview.click()\n"
        "(previewing,) = set(threading.enumerate()) - before\n"
        "form.columns[0].value, form.columns[1].value = 'asked', 'said'\npreviewing.join()"
    )
    assert kernel.printed("print(*errors(), panel._message.value)") == ""
    assert (
        kernel.printed("panel._start.click(); print(run is panel.run, run.wait().status)") == "True finished"
    )


@pytest.mark.slow
def test_an_error_about_a_variable_goes_once_a_cell_has_made_it(kernel):
    error = "print(panel._form.fields['data.source'].error)"
    assert "no variable named rows" in kernel.printed(f"panel = nbfinetune.Panel('data: $rows\\n')\n{error}")
    kernel.printed("rows = [{'text': 'Hello'}]")
    assert kernel.printed(error) == ""
