import pytest

from nbfinetune import Run
from tests.notebook.written_run import WrittenRun

pytestmark = pytest.mark.slow

ROWS = "rows = [{'q': f'What is {n} and {n}?', 'a': str(2 * n)} for n in range(12)]"


def test_loading_the_extension_imports_nothing_heavy_and_gives_help(kernel):
    heavy = "{'torch', 'transformers', 'mlflow', 'pandas', 'plotly', 'ipywidgets', 'pydantic'}"
    assert kernel.printed(f"%reload_ext nbfinetune\nprint({heavy} & set(sys.modules))") == "set()"
    kernel.run("%%finetune?")
    page = kernel.reply["payload"][0]["data"]["text/plain"]
    assert all(word in page for word in ("--gpus", "--name", "--wait", "--from", "$name"))


def test_tab_completes_options_keys_values_files_and_variables(kernel, tmp_path):
    (tmp_path / "talks.jsonl").touch()
    kernel.printed("my_rows = []")
    for typed, offered in {
        " run --w": ["%%finetune run --wait"],
        " run --from my": ["%%finetune run --from my_rows"],
        "\nmod": ["model: "],
        "\nlora:\n  r: 8\n  lora_a": ["  lora_alpha: "],
        "\nlora:\n  r: 8\n\neng": ["engine: "],
        "\ntrain: {max_steps: 5, learn": ["train: {max_steps: 5, learning_rate: "],
        "\ntrain: {max_steps: 5}\ncompute:\n  # how many: {\n  gp": ["  gpus: "],
        "\ntrain:\n  adam_beta": ["  adam_beta1: ", "  adam_beta2: "],
        "\nengine: u": ["engine: unsloth"],
        "\nlora: {use_dora: t": ["lora: {use_dora: true"],
        "\ndata: tal": ["data: talks.jsonl"],
        "\ndata: $my": ["data: $my_rows"],
    }.items():
        assert kernel.completions(f"%%finetune{typed}") == offered
    assert kernel.completions("my_ro") == ["my_rows"]  # Python cells are left alone


def test_bad_input_gives_its_cause_with_no_traceback_and_starts_nothing(kernel, tiny_model, home):
    kernel.printed(ROWS)
    good = f"\nmodel: {tiny_model}\ndata: $rows"
    for cell, cause in {
        f"{good}\ntrain: {{learning_rte: 2e-4}}": "Did you mean learning_rate?",
        f"{good}\nlora: {{r: $rws}}": "lora.r: the notebook has no variable named rws. Did you mean $rows?",
        f"{good}[:5]": "takes a variable's name",
        f"{good}\n\tlora: false": "line 4",
        f" --gpus 99{good}": "compute.gpus: asked for 99",
        f" --gpus many{good}": "give a count",
        f" --wiat{good}": "--wiat",
        f" my-run{good}": "goes in --name",
        f" --name ../up{good}": "cannot be a run's name",
        " --from panel": "no variable named panel",
        " --from rows": "rows is a list",
        "": "model: missing",
    }.items():
        shown = kernel.error(f"%%finetune{cell}")
        assert shown.startswith("InputError: ") and cause in shown, shown
    assert not list(home.glob("runs/*"))


def test_a_cell_trains_on_notebook_values_and_a_second_go_makes_a_second_run(kernel, tiny_model):
    kernel.printed(f"""{ROWS}
import pandas
frame, rank = pandas.DataFrame(rows), 4
def as_pair(row):
    return {{"prompt": row["q"], "completion": row["a"]}}""")
    body = f"""model: {tiny_model}
data: {{source: $frame, formatting_func: $as_pair}}
lora: {{r: $rank}}
train: {{max_steps: 3, learning_rate: 2e-4}}"""
    outputs = kernel.run(f"%%finetune first --name sums --gpus 0 --wait\n{body}")
    assert kernel.reply["status"] == "ok", outputs
    stills = [output["data"] for output in outputs if "text/html" in output.get("data", {})]
    assert "sums: finished  [####################] step 3 of 3  loss " in stills[-1]["text/plain"]
    assert "image/png" in stills[-1]
    assert kernel.printed("print(first.recipe.lora.r, len(first.metrics))") == "4 3"

    kernel.printed(f"%%finetune --name sums --gpus 0\n{body}")
    name, status = kernel.printed("print(run.name, run.status)").split()
    assert name == "sums-2" and status in ("queued", "running")
    assert Run("sums").status == "finished"
    assert kernel.printed("print('torch' in sys.modules)") == "False"


def test_an_interrupt_ends_the_waiting_and_says_how_to_stop_the_run(kernel, tiny_model, chats):
    kernel.printed(
        f"panel = nbfinetune.Panel({{'model': '{tiny_model}', 'data': '{chats}', 'lora': {{'r': 2}}}})"
    )
    cell = "%%finetune long --from panel --wait\nlora: {lora_alpha: 6}\ntrain: {max_steps: 100000}"
    shown = kernel.error(cell, interrupt_on="text/plain")
    assert shown.startswith("Stopped waiting.") and "long.stop()" in shown
    assert kernel.printed("print(long.status)") in ("queued", "running")
    assert kernel.printed("print(long.recipe.lora.r, long.recipe.lora.lora_alpha)") == "2 6.0"


def test_a_failure_shows_the_ranks_own_error_in_the_cell(kernel, tiny_model, chats):
    cell = f"""%%finetune --wait
model: {tiny_model}
data: {chats}
compute: {{gpus: 0, processes: 2}}
train: {{adam_beta1: 7}}"""
    outputs = kernel.run(cell)
    assert "Invalid beta parameter" in "\n".join(kernel.reply["traceback"])
    still = [output["data"]["text/plain"] for output in outputs if "data" in output][-1]
    assert "Invalid beta parameter" in still and "ChildFailedError" not in still


def test_a_removed_run_does_not_stop_the_other_views(kernel):
    gone, kept = WrittenRun("gone"), WrittenRun("kept")
    kernel.printed("display(nbfinetune.Run('gone'), nbfinetune.Run('kept'))")
    gone.end()
    gone.folder.remove()
    kept.train(7)
    kept.end()
    outputs = kernel.run("display(nbfinetune.Run('kept'))")
    assert "kept: finished" in outputs[-1]["data"]["text/plain"]
    assert not [output for output in outputs if "text" in output]


def test_a_panel_offers_data_made_after_it_and_starts_a_cell_with_no_body(kernel, tiny_model):
    kernel.printed(f"panel = nbfinetune.Panel({{'model': '{tiny_model}', 'data': 'later.jsonl'}})")
    kernel.printed("""rows = [{"text": "Hello"}]\nopen("later.jsonl", "w").write('{"text": "Hello"}')""")
    assert kernel.printed("print(*panel._form.data.options)") == "$rows later.jsonl"
    kernel.printed("%%finetune --from panel --name bare")
    assert Run("bare").recipe.data.source.endswith("later.jsonl")
