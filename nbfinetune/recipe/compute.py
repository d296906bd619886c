"""The recipe's `compute:` section."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import ByteSize, Field, field_validator

from nbfinetune.recipe.deepspeed import DeepSpeedJson
from nbfinetune.recipe.section import Count, Integer, Section
from nbfinetune.secrets import MASK, masked

_Index = Annotated[Integer, Field(ge=0)]
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_OUR_VARIABLES = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|NBFINETUNE_.*")
_ONLY_A_MASK = f"is {MASK}, which is shown in place of a value. Write the value itself"
_ONE_TASK = "each node gets one task, which starts its ranks. Set compute.gpus or compute.processes"
_NOT_FOR_SBATCH = {
    "nodes": "set compute.nodes",
    "gpus": "set compute.gpus, which counts per node",
    **dict.fromkeys(("ntasks", "ntasks-per-node", "ntasks-per-gpu", "gpus-per-task"), _ONE_TASK),
    **dict.fromkeys(("output", "error", "open-mode"), "the job's log is kept in the run's folder"),
    **dict.fromkeys(("export", "export-file"), "the job gets your environment. Add to it with compute.env"),
    **dict.fromkeys(
        ("array", "batch", "wrap", "wait", "test-only", "parsable", "quiet", "help", "usage", "version"),
        "a run is one batch job, which nbfinetune submits and follows",
    ),
}


class Container(Section):
    image: Annotated[str, Field(pattern=r"^[^-\x00-\x1f][^\x00-\x1f]*$")]
    """The image's name or path. Its `python3` must have nbfinetune installed."""
    runtime: Literal["apptainer", "pyxis", "docker"] = "apptainer"
    """The container runtime."""
    mounts: list[str] = []
    """Extra folders to mount in the container: `/path`, `/path:/inside` or `/path:/inside:ro`."""

    @field_validator("image", mode="before")
    @classmethod
    def _path(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("mounts")
    @classmethod
    def _absolute_paths(cls, value: list[str]) -> list[str]:
        for mount in value:
            if not re.fullmatch(r"/[^:]*(:/[^:]*(:ro)?)?", mount):
                raise ValueError(f"{mount!r} is not `/path`, `/path:/inside` or `/path:/inside:ro`")
        return value


class Compute(Section):
    profile: str | None = None
    """The name of a file of shared `compute` settings. Keys in the recipe override it."""
    gpus: _Index | list[_Index] | None = None
    """The number of GPUs per node, or a list of their ids. 0 uses the CPU. Default: one GPU if present."""
    processes: Count | None = None
    """The number of training processes (ranks) per node when training on the CPU."""
    nodes: Count = 1
    """The number of machines. More than one needs `slurm`."""
    strategy: Literal["auto", "ddp", "fsdp", "zero2", "zero3"] = "auto"
    """How to distribute the model. `auto` is ddp if the whole model fits on each GPU, and otherwise fsdp."""
    offload: bool = False
    """Keep the optimizer state in CPU memory, and with zero3 the weights too. The default is then zero3."""
    deepspeed: DeepSpeedJson = None
    """Your own DeepSpeed settings, for ZeRO stage 2 or 3: a JSON file, or its keys."""
    max_memory: ByteSize | None = None
    """The memory limit of each rank, such as `8GiB`. A plain number is in GiB."""
    slurm: dict[str, str | bool] | None = None
    """Run as a Slurm job, with these long options of sbatch: `{partition: gpu, time: 4:00:00}`."""
    env: dict[str, str] = {}
    """Environment variables for the run, such as NCCL's. `$NAME` in a value is not expanded."""
    setup: str | None = None
    """Lines of bash that run first, such as `module load cuda`."""
    container: Container | None = None
    """Train inside a container on each node."""
    stage: list[Literal["model", "environment"]] = []
    """What to copy to each node's own disk ($TMPDIR) before training."""
    host: str | None = None
    """Launch from this machine, reached with your own ssh: `login.example.org` or `me@login`."""

    def __repr_args__(self) -> Any:
        return [(key, masked(value, f"compute.{key}")) for key, value in super().__repr_args__()]

    @field_validator("max_memory", mode="before")
    @classmethod
    def _bare_number_is_gib(cls, value: Any) -> Any:
        if isinstance(value, bool) or value == 0:
            raise ValueError("must be a size, such as 8GiB")
        # Nobody means a limit of under a mebibyte, and larger numbers are bytes as we store them.
        return int(value * 2**30) if isinstance(value, int | float) and value < 2**20 else value

    @field_validator("gpus")
    @classmethod
    def _each_gpu_once(cls, value: Any) -> Any:
        if isinstance(value, list) and len(set(value)) < len(value):
            raise ValueError("lists a GPU twice")
        return value

    @field_validator("slurm", mode="before")
    @classmethod
    def _sbatch_options(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return {} if value else None
        if not isinstance(value, Mapping):
            return value
        options: dict[str, str | bool] = {}
        for key, given in value.items():
            name = str(key).removeprefix("--").replace("_", "-")
            name = "cpus-per-task" if name == "cpus" else name
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise ValueError(f"{key!r} is not a long option of sbatch, such as `partition` or `time`")
            if name in _NOT_FOR_SBATCH:
                raise ValueError(f"remove `{name}`: {_NOT_FOR_SBATCH[name]}")
            if not isinstance(given, str | int | float) or _CONTROL.search(str(given)):
                raise ValueError(f"`{name}` must be one line of text, a number, true or false")
            options[name] = given if isinstance(given, bool) else str(given)
        if not re.fullmatch(r"USR1@\d+", str(options.get("signal", "USR1@1"))):
            raise ValueError("`signal` must be USR1@SECONDS: how long before the time limit to checkpoint")
        return options

    @field_validator("env", mode="before")
    @classmethod
    def _variables(cls, value: Any) -> Any:
        # No message here may quote a value, which `NAME=value` would be too.
        if not isinstance(value, Mapping) or any("=" in str(name) for name in value):
            raise ValueError("must give each variable as `NAME: value`, such as {NCCL_DEBUG: WARN}")
        for name, text in value.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
                raise ValueError(f"{name!r} cannot be a variable's name. Use letters, digits and `_`")
            if text == MASK:
                raise ValueError(f"{name} {_ONLY_A_MASK}")
            if _OUR_VARIABLES.fullmatch(name):
                raise ValueError(f"nbfinetune sets {name} itself. Remove it")
            if isinstance(text, bool) or not isinstance(text, str | int | float) or "\0" in str(text):
                raise ValueError(f"{name} must be text or a number. Put its value in quotes")
        return {name: str(text) for name, text in value.items()}

    @field_validator("setup", mode="before")
    @classmethod
    def _lines(cls, value: Any) -> Any:
        if value == MASK:
            raise ValueError(_ONLY_A_MASK)
        is_lines = isinstance(value, list) and all(isinstance(line, str) for line in value)
        return "\n".join(value) if is_lines else value

    @field_validator("stage", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("host")
    @classmethod
    def _ssh_destination(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"(\w[\w.@-]*@)?\w[\w.-]*", value, re.ASCII):
            raise ValueError("must be `name` or `user@name`. Ports, keys and jump hosts go in ~/.ssh/config")
        return value
