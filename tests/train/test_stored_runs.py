"""Stopped runs of each task, engine and strategy, and their curves, as format 1's Trainer made them."""

import json
import os
import tarfile
from pathlib import Path

import pytest
import torch
import transformers

from nbfinetune import Run
from nbfinetune.export.merge import merge
from nbfinetune.model.result import Result
from nbfinetune.model.scoring import base_and_tuned
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe.load import load_recipe
from nbfinetune.runs.folder import RunFolder
from tests.formats.write_kinds import KINDS, MADE_IN
from tests.training import HAS_DEEPSPEED, curve

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    with tarfile.open(Path(__file__).parents[1] / "formats/1/kinds.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for path in [*folder.glob("runs/*/recipe.yaml"), *folder.glob("runs/*/plan.json")]:
        path.write_text(path.read_text().replace(str(MADE_IN), str(folder)))
    return folder


@pytest.fixture(params=KINDS)
def run(request, stored):
    if "zero" in request.param and not (HAS_DEEPSPEED or os.environ.get("CI")):
        pytest.skip("needs the deepspeed extra")
    return Run(stored / "runs" / request.param)


def assert_on_the_curves(run, stored, kind):
    for column, points in json.loads((stored / "curves.json").read_text())[kind].items():
        expected = {int(step): value for step, value in points.items()}
        assert curve(run, column) == pytest.approx(expected, abs=1e-5, rel=1e-5 * (column == "grad_norm"))


def test_the_recipe_gives_the_stored_curves(ranks, stored, run):
    engine = Plan.of(RunFolder(run.folder)).engine
    recipe = load_recipe(run.recipe, {"engine": engine})
    # A stop logs its step, and so changes which steps a later point is the mean of.
    again = ranks.resume(ranks.train(recipe, 3)) if recipe.train.logging_steps > 1 else ranks.train(recipe)
    assert_on_the_curves(again, stored, run.name)


def test_the_stopped_run_resumes_onto_them_and_merges(ranks, stored, run):
    assert run.status == "stopped"
    assert_on_the_curves(ranks.resume(run), stored, run.name)
    ids, folder = torch.arange(3, 40)[None], merge(str(run.folder), None, None, None)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    before, after = base_and_tuned(Result.open(str(run.folder), None), lambda model, _: model(ids).logits)
    merged = kind.from_pretrained(folder)(ids).logits
    assert (merged - after).norm() < (before - after).norm() / 100
