"""The workshop and the recipe notebooks. benchmarks/workshop.py runs the lessons on a real model."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from nbfinetune.api.finetune import recipes_of
from nbfinetune.recipe.freeze import freeze
from nbfinetune.recipe.load import dump_yaml, load_recipe
from tests.training import HAS_DEEPSPEED, cli, start

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
LESSONS, RECIPES = (sorted(NOTEBOOKS.glob(f"{folder}/*.ipynb")) for folder in ("workshop", "recipes"))
# What the saved notebook must show, and what the full-scale dry run must print.
SHOWN = {
    "1-first-fine-tune": ["first: finished", "Lisbon"],
    "2-what-it-trains-on": ["max_length", "Your next loaf is free"],
    "3-rank-and-learning-rate": ["tries.4", "reckless"],
    "4-evaluate-merge-register": ["is_correct", "models:/sql-assistant/1", "looks_like_sql"],
    "5-your-own-data": ["mine: finished", "(not in the table)"],
    "6-rewards": ["cut off", "short: finished", "held-out rows"],
    "7-images": ["Image of 128 x 128", "parcels: finished", "data:image/jpeg", "held-out rows"],
    "8-wrong-rows": ["model_answer", "Trained tokens are underlined", "cleaned", "unchanged"],
    "qwen-grpo-gsm8k": ["gsm8k: finished", "rewards/correct"],
    "llama-unsloth": ["models:/main.default.llama_finetome/1", "version '2'"],
    "phi-classifier-rocm": ["eval_accuracy", "tokens a second"],
    "llama-full-zero2": ["stopped at step", "llama-alpaca: finished"],
    "mixtral-fsdp": ["mixtral-sql: finished", "Paris"],
}
PLANNED = {
    "qwen-grpo-gsm8k": ["1 rank(s) on the GPU", "task: grpo", "correct.pkl"],
    "llama-unsloth": ["4 rank(s) on the GPU", "engine: unsloth", "optim: adamw_8bit"],
    "phi-classifier-rocm": ["apptainer exec", "train[:1%]"],
    "llama-full-zero2": ["32 rank(s) on the GPU", "#SBATCH --requeue", "stage: 2"],
    "mixtral-fsdp": ["16 rank(s) on the GPU", "strategy: fsdp", "export TMPDIR=/local/ssd"],
}


def execute(path, folder):
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert [text for text in SHOWN[path.stem] if text not in shown] == []


def tagged(path, tag):
    return [cell.source for cell in nbformat.read(path, 4).cells if tag in cell.metadata.get("tags", [])]


def test_every_notebook_is_tested_has_no_outputs_and_links_to_what_exists():
    assert {path.stem for path in NOTEBOOKS.rglob("*.ipynb")} >= {"quickstart", *SHOWN}
    assert [path.stem for path in (*LESSONS, *RECIPES) if path.stem not in SHOWN] == []
    for path in (*LESSONS, *RECIPES):
        cells = nbformat.read(path, 4).cells
        assert not any(cell.get("outputs") for cell in cells)
        for link in re.findall(r"\]\((\S+\.ipynb)\)", "".join(cell.source for cell in cells)):
            assert (path.parent / link).is_file()
    assert all(tagged(path, "solution") for path in LESSONS)


@pytest.mark.slow
@pytest.mark.parametrize("numbers", ["14", "23", "5", "6", "8"])
def test_the_lessons_run_with_their_solutions(tmp_path, monkeypatch, tiny_model, numbers):
    monkeypatch.setenv("NBFINETUNE_EXAMPLE_MODEL", str(tiny_model))
    monkeypatch.setenv("NBFINETUNE_TRACKING", "off")
    for number in numbers:
        execute(LESSONS[int(number) - 1], tmp_path)


@pytest.mark.slow
def test_the_lesson_on_images_runs(tmp_path, monkeypatch, model_of, no_mlflow):
    monkeypatch.setenv("NBFINETUNE_EXAMPLE_MODEL", str(model_of("idefics3")))
    execute(LESSONS[6], tmp_path)


@pytest.mark.slow
def test_lesson_4_takes_the_latest_run_of_lesson_1_and_finishes_it(kernel, tiny_model, chats):
    for _ in range(2):
        start(tiny_model, chats, "first").stop()
    kernel.printed(nbformat.read(LESSONS[3], 4).cells[1].source)
    assert kernel.printed("print(run.name, run.status)") == "first-2 finished"


@pytest.mark.slow
@pytest.mark.usefixtures("no_mlflow")
@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_notebook_runs_in_its_small_form(tmp_path, path):
    if "zero2" in path.stem and not (HAS_DEEPSPEED or os.environ.get("CI")):
        pytest.skip("needs the deepspeed extra")
    execute(path, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_at_full_scale_passes_a_dry_run(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    # A dry run looks for the GPUs and the packages. Those of a job it takes on trust.
    for package in ("unsloth", "deepspeed"):
        (tmp_path / "installed" / package).mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"), prepend=os.pathsep)
    [settings] = tagged(path, "settings")
    exec(settings, cell := {"__name__": "__main__"})
    for recipe in recipes_of(load_recipe(cell["recipe"])):
        keys = freeze(recipe, tmp_path / "inputs").model_dump(mode="json", exclude_unset=True)
        keys["compute"].setdefault("slurm", {})
        Path("recipe.yaml").write_text(dump_yaml(keys))
        said = cli("run", "recipe.yaml", "--dry-run")
        assert said.returncode == 0, said.stderr
        expected = [*PLANNED[path.stem], f"#SBATCH --nodes={recipe.compute.nodes}"]
        assert [text for text in expected if text not in said.stdout] == []
