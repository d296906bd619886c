"""Containers, and AMD GPUs, through stand-ins for each runtime and for the driver's files."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from nbfinetune import InputError
from nbfinetune.launch.container import command, mounts
from nbfinetune.plan.engine import choose_engine, choose_precision
from nbfinetune.plan.hardware import amd, nvidia
from nbfinetune.plan.hardware.placement import GPU_VARIABLES, Gpu, Placement, showing_only, visible_gpus
from nbfinetune.runs.folder import RunFolder
from nbfinetune.supervisor.devices import Sampler
from nbfinetune.supervisor.nodes import Node
from tests.cluster import runtime as stand_in
from tests.cluster.slurm import AWKWARD, for_workers, jobs, processes_of
from tests.training import curve, recipe, start, wait_for_step, wait_until

H100S = [Gpu(index, f"GPU-{index}", "H100", 80 << 30, 80 << 30, (9, 0)) for index in range(2)]


@pytest.mark.slow
@pytest.mark.usefixtures("no_mlflow")
@pytest.mark.parametrize(("runtime", "nodes"), [("apptainer", 2), ("pyxis", 1), ("docker", None)])
def test_a_run_trains_inside_each_runtime(request, tmp_path, monkeypatch, tiny_model, chats, runtime, nodes):
    program = tmp_path / "bin" / {"pyxis": "srun"}.get(runtime, runtime)
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -P {stand_in.__file__} {program.name} "$@"\n')
    program.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("RUNTIME_CALLS", str(tmp_path / "calls"))
    if runtime == "docker":  # whose workers must end with it
        monkeypatch.delenv("PRELOADED_SERVER")
    monkeypatch.setenv("RUNTIME_IMAGE", json.dumps(for_workers()))
    monkeypatch.setenv("NBFINETUNE_HOME", str(home := tmp_path / f"home {AWKWARD}"))
    monkeypatch.setenv("HF_TOKEN", "a-secret-of-the-user")
    model = shutil.copytree(tiny_model, tmp_path / f"model {AWKWARD}")
    settings = {
        "compute__container": {"runtime": runtime, "image": f"image {AWKWARD}"},
        "compute__env": {"NOTE": f"{AWKWARD}\n"},
        "train__max_steps": 10**6,
    }
    if nodes:
        request.getfixturevalue("slurm")
        settings |= {"compute__slurm": {}, "compute__nodes": nodes}
    run = start(model, chats, **settings)
    wait_for_step(run, 10)
    ranks = processes_of(run.folder, "nbfinetune.process.rank")
    assert [rank.environ()["NOTE"] for rank in ranks] == [f"{AWKWARD}\n"] * (nodes or 1)
    if nodes:
        run.stop()
        assert (run.status, jobs()) == ("stopped", [])
    else:  # Docker's daemon would keep a container whose client has died
        processes_of(run.folder, "nbfinetune.launch.container")[0].kill()
    wait_until(lambda: not processes_of(run.folder), 60)

    assert curve(run)[10] < curve(run)[1]
    calls = [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]
    assert [call["mounts"] for call in calls] == [[str(home), str(model)]] * (nodes or 1)
    assert any(word.endswith(f"image {AWKWARD}") for word in calls[0]["words"])
    written = [path for path in (tmp_path / "calls", *run.folder.rglob("*")) if path.is_file()]
    assert not any(b"a-secret-of-the-user" in path.read_bytes() for path in written)
    assert not list(tmp_path.rglob("pwned"))


@pytest.fixture
def amd_node(tmp_path, monkeypatch):
    """A CPU, then three MI300X. The first of them belongs to another job, so it cannot be opened."""
    files = {"dev/kfd": "", "dev/dri/renderD129": "", "dev/dri/renderD130": ""}
    files["sys/class/kfd/kfd/topology/nodes/0/properties"] = "cpu_cores_count 96\nsimd_count 0\n"
    for node, minor in ((2, 128), (3, 129), (10, 130)):
        files[f"sys/class/kfd/kfd/topology/nodes/{node}/properties"] = (
            f"simd_count 1216\ngfx_target_version 90402\ndrm_render_minor {minor}\nunique_id {minor}\n"
        )
        facts = {"mem_info_vram_total": 192 << 30, "mem_info_vram_used": node << 30, "gpu_busy_percent": 87}
        files |= {
            f"sys/class/drm/renderD{minor}/device/{name}": f"{value}\n" for name, value in facts.items()
        }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(amd, "ROOT", tmp_path)
    monkeypatch.setattr(amd, "torch_has_rocm", lambda: True)
    monkeypatch.setattr(nvidia, "visible_devices", list)
    for name in GPU_VARIABLES:
        monkeypatch.delenv(name, raising=False)


def test_amd_gpus_are_found_sampled_and_planned_for(amd_node, monkeypatch):
    gpus = visible_gpus()
    assert [(gpu.name, gpu.free_bytes >> 30) for gpu in gpus] == [("AMD gfx942", 189), ("AMD gfx942", 182)]
    assert Sampler(gpus[1:], Node()).sample([])["gpus"] == [
        {"index": 1, "utilization": 87, "memory_gib": 10, "total_gib": 192}
    ]
    assert showing_only(gpus[1:], {"HIP_VISIBLE_DEVICES": "0,1"}) == {"ROCR_VISIBLE_DEVICES": "1"}
    asked, placement = recipe("org/model", "data"), Placement(2, gpus)
    assert choose_precision(asked, placement)[0] == "bf16"
    assert "written for NVIDIA" in choose_engine(asked, placement, {"model_type": "llama"}, "chat")[1]
    monkeypatch.setattr(amd, "torch_has_rocm", lambda: False)
    assert (visible_gpus(), visible_gpus(any_torch=True)) == ([], gpus)


@pytest.mark.parametrize(
    ("env", "ordinals"),
    [
        ({"ROCR_VISIBLE_DEVICES": "GPU-0000000000000082"}, [1]),
        ({"ROCR_VISIBLE_DEVICES": "1,0", "HIP_VISIBLE_DEVICES": "1"}, [0]),
        ({"ROCR_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "1"}, [1]),
        ({"CUDA_VISIBLE_DEVICES": ""}, []),
    ],
)
def test_the_variables_that_hide_amd_gpus_are_honoured(amd_node, monkeypatch, env, ordinals):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert [gpu.amd_card.ordinal for gpu in visible_gpus()] == ordinals


def in_container(runtime, model="org/model", **keys):
    return recipe(model, "data", compute__container={"runtime": runtime, "image": "image", **keys})


def options_for(runtime, gpus):
    words, env = command(in_container(runtime), RunFolder(Path("/home/runs/sql")), 1, gpus)
    return stand_in.parse(runtime, words[1:])[0], env


def test_each_runtime_gets_the_flags_of_the_gpus_maker(amd_node):
    options, env = options_for("apptainer", H100S)
    assert (options.nv, options.rocm, env["APPTAINERENV_CUDA_VISIBLE_DEVICES"]) == (
        True,
        False,
        "GPU-0,GPU-1",
    )
    options, env = options_for("apptainer", visible_gpus())
    assert (options.nv, options.rocm, env["APPTAINERENV_ROCR_VISIBLE_DEVICES"]) == (False, True, "0,1")
    assert options_for("docker", H100S)[0].gpus == ['"device=GPU-0,GPU-1"']
    options, _ = options_for("docker", visible_gpus())
    assert options.device[:3] == ["/dev/kfd", "/dev/dri/renderD129", "/dev/dri/renderD130"]
    assert (options.gpus, options.group_add) == ([], [str(os.getgid())])


def test_a_model_of_links_is_mounted_with_what_they_point_to(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    (tmp_path / "blobs/1").touch()
    (tmp_path / "snapshot/config.json").symlink_to("../blobs/1")
    found = mounts(
        in_container("docker", tmp_path / "snapshot", mounts=["/a:/b:ro"]), RunFolder(Path("/h/runs/x"))
    )
    shown = [f"{tmp_path}/{name}:{tmp_path}/{name}:ro" for name in ("blobs", "snapshot")]
    assert list(map(str, found)) == ["/h:/h", *shown, "/a:/b:ro"]


@pytest.mark.parametrize("path", ["/a,b", '/a"b', "/a\nb"])
def test_a_path_that_a_runtime_would_split_is_refused(home, path):
    with pytest.raises(InputError, match="cannot be mounted"):
        start("org/model", "data", compute__container={"image": "image", "mounts": [path]})
    assert not home.exists()
