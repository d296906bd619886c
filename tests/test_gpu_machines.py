"""What differs between machines with GPUs, against stand-ins for those machines."""

import sysconfig
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.utils import save_and_load

from nbfinetune import Recipe
from nbfinetune.compat import trl_loss_runs_on
from nbfinetune.model.loading import with_adapter
from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.engine import choose_ops
from nbfinetune.train.strategies.replicated import Replicated
from tests import tiny


def test_without_pythons_headers_no_engine_asks_triton_to_compile(tmp_path, monkeypatch, need_program):
    pytest.importorskip("triton")
    need_program("gcc", "gcc")
    paths = sysconfig.get_paths()
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: paths | {"include": str(tmp_path)})
    ops, why = choose_ops(torch.bfloat16, SimpleNamespace(on_gpu=True, capability=(9, 0)))
    assert ops is plain and "Python.h; install python3." in why
    assert not trl_loss_runs_on("cuda")
    (tmp_path / "Python.h").touch()
    assert choose_ops(torch.bfloat16, SimpleNamespace(on_gpu=True, capability=(9, 0)))[1] is None
    assert trl_loss_runs_on("cuda")


def test_an_adapter_is_never_read_onto_the_first_gpu(tmp_path, monkeypatch):
    """PEFT reads onto `cuda` where there is one, and safetensors takes that to mean cuda:0."""
    get_peft_model(tiny.build_model(), LoraConfig()).save_pretrained(tmp_path)
    read, devices = save_and_load.safe_load_file, []
    monkeypatch.setattr(
        save_and_load, "safe_load_file", lambda path, device: devices.append(device) or read(path)
    )
    for module in ("peft.peft_model", "peft.utils.save_and_load"):
        monkeypatch.setattr(f"{module}.infer_device", lambda: "cuda")
    recipe = Recipe(model="any", data="any")
    continued = with_adapter(tiny.build_model(), SimpleNamespace(first_adapter=tmp_path), recipe, None)

    plan, group = SimpleNamespace(device="cpu", precision="fp32"), SimpleNamespace(size=1)
    resumed = Replicated(SimpleNamespace(recipe=recipe, plan=plan, group=group))
    resumed.start(continued, continued, lambda: torch.optim.SGD(continued.parameters()))
    torch.save(resumed.optimizer.state_dict(), tmp_path / "optimizer.pt")
    resumed.restore(tmp_path)
    assert devices == ["cpu", "cpu"]
