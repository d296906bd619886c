"""`train.fp8`, in plain torch. test_kernels.py holds the GPU's product to this one."""

import copy
from dataclasses import asdict

import pytest
import torch

from nbfinetune.model.lora_targets import Targets
from nbfinetune.recipe import Lora
from tests import families, tiny
from tests.fast.reference import adapted, gradient_errors, random_rows, stock_gradients
from tests.fast.step import Step
from tests.training import notes, start


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_training_is_near_exact_and_an_evaluation_is_exact(family):
    is_stock, rows = family != "llama", random_rows()
    model = families.build(family) if is_stock else tiny.build_model()
    model = adapted(model, asdict(Targets.of(model, Lora())))
    loss, gradients = stock_gradients(copy.deepcopy(model), rows)
    step = Step(model, stock=is_stock, fp8=True)
    found = step.run(rows)
    assert found[0] != pytest.approx(loss, rel=1e-6) and found[0] == pytest.approx(loss, rel=0.01)
    errors = torch.tensor(list(gradient_errors(found[1], gradients).values()))
    assert 0.001 < errors.median() < 0.2
    model.eval()
    assert step.run(rows)[0] == pytest.approx(loss, rel=1e-6)


@pytest.mark.slow
def test_where_it_cannot_be_had_the_run_says_so(tiny_model, chats):
    run = start(tiny_model, chats, train__fp8=True, train__max_steps=1).wait()
    assert "train.fp8 has no effect in this run: it needs an H100" in notes(run)
