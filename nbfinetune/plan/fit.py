"""Whether a recipe fits the devices, the host and the disk; and if not, the smallest change that would."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from nbfinetune.errors import InputError
from nbfinetune.plan.decide import checkpoints_activations, count_steps, longest_row_allowed
from nbfinetune.plan.engine import choose_engine, choose_precision
from nbfinetune.plan.hardware.placement import Gpu, expected_placement, place, visible_gpus
from nbfinetune.plan.memory.shape import Shape
from nbfinetune.plan.memory.tokens import Tokens, pack_length
from nbfinetune.plan.memory.usage import (
    CUDA_CONTEXT,
    HOST_OF_A_CPU_RANK,
    HOST_OF_A_GPU_RANK,
    Memory,
    Setting,
    memory_of,
    state_bytes,
)
from nbfinetune.plan.model_config import for_data
from nbfinetune.plan.strategy import check_strategy, choose_strategy
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.load import load_recipe
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.runs.disk import free_disk
from nbfinetune.runs.folder import home
from nbfinetune.system import free_host_memory

_USUAL_PROMPT = 256  # tokens
MARGIN = 1.1  # what the estimate may be off by
Verdict = Literal["fits", "unknown", "tight", "no"]
_WORST_LAST: tuple[Verdict, ...] = ("fits", "unknown", "tight", "no")


@dataclass(frozen=True)
class Machine:
    gpus: list[Gpu]
    host: int
    """Free bytes of memory, within the container's limit."""
    disk: int

    @classmethod
    def here(cls) -> "Machine":
        return cls(visible_gpus(), free_host_memory(), free_disk(home()))


@dataclass(frozen=True)
class Need:
    """Bytes of one resource. `room` is None where it cannot be seen from here."""

    peak: int
    least: int
    room: int | None

    @property
    def verdict(self) -> Verdict:
        if self.room is None:
            return "unknown"
        return "fits" if self.least * MARGIN <= self.room else "tight" if self.least <= self.room else "no"


@dataclass(frozen=True)
class Fit:
    setting: Setting
    memory: Memory
    steps: int | None
    needs: dict[str, Need]
    """`gpu` for each GPU, `host` for each node, and `disk`."""

    @property
    def verdict(self) -> Verdict:
        return max((need.verdict for need in self.needs.values()), key=_WORST_LAST.index)


def _steps(recipe: Recipe, data: dict[str, Any] | None, ranks: int) -> int | None:
    train = recipe.train
    if train.max_steps or not data:
        return train.max_steps
    pack = pack_length(train, data["longest"])
    rows = sum(drawn for _, drawn in data.get("mix", ())) or data["train_rows"]
    units = math.ceil(data["tokens"] * rows / data["train_rows"] / pack) if train.packing else rows
    return count_steps(train, units, ranks, data["task"])[2]


def _step_tokens(recipe: Recipe, data: dict[str, Any], steps: int, ranks: int) -> list[int]:
    """Of the very steps that the run will make. Packs are all about full, and slow to work out."""
    import numpy as np  # not at the top, where every command would wait for it

    from nbfinetune.plan.schedule import Schedule, epoch_units, order_seed

    train, sides = recipe.train, TASKS[data["task"]].rows_per_example
    if train.packing:
        return []
    lengths = np.minimum(data["lengths"], sides * (train.max_length or data["longest"]))
    units = epoch_units(lengths, False, 0, data.get("mix", ()))
    batch = count_steps(train, len(units), ranks, data["task"])[0]
    return Schedule(units, batch, order_seed(train)).tokens(lengths, steps, ranks)


def _disk(setting: Setting, steps: int | None, data: dict[str, Any] | None) -> int:
    """The checkpoints that are kept, the best, and the one being written. The output is links to one."""
    recipe, train = setting.recipe, setting.recipe.train
    evaluations = 4 * bool(data["eval_rows"] if data else recipe.data.eval not in (None, "auto"))
    if train.save_strategy == "no":
        count = 1 + 2 * train.load_best_model_at_end
    elif train.save_total_limit:
        count = train.save_total_limit + 1 + bool(evaluations)
    else:
        every = train.save_steps or steps or 1
        count = math.ceil((1 if every < 1 else steps or 1) / every) + evaluations
    return min(count, steps or count) * setting.trainable * (4 + state_bytes(recipe))


def fit_of(
    recipe: Recipe, config: dict[str, Any], data: dict[str, Any] | None, machine: Machine, download: int = 0
) -> Fit | None:
    """None if the config does not tell the model's size. `download` is what the disk must also take."""
    if not (shape := Shape.of(config)):
        return None
    compute = recipe.compute
    away = compute.slurm is not None or bool(compute.host)
    if away:
        count = len(compute.gpus) if isinstance(compute.gpus, list) else compute.gpus
        placement = expected_placement(compute.model_copy(update={"slurm": {}, "gpus": count}))
    else:
        placement = place(compute, machine.gpus)
    task, max_length = (data or {}).get("task") or recipe.task or "chat", longest_row_allowed(recipe, config)
    precision = choose_precision(recipe, placement)[0]
    check_strategy(recipe, placement, precision)
    strategy = choose_strategy(recipe, placement, config, task, precision)[0]
    engine = choose_engine(recipe, placement, for_data(config, data), task, strategy)[0]
    steps = _steps(recipe, data, placement.ranks)
    if TASKS[task].on_policy:
        tokens = Tokens.of_rollouts(recipe, data["longest"] if data else _USUAL_PROMPT, placement.ranks)
    elif data and steps:
        tokens = Tokens.of(recipe, data, _step_tokens(recipe, data, steps, placement.ranks))
    else:
        tokens = Tokens.unread(recipe, max_length)
    checkpointing = checkpoints_activations(recipe, placement, config, precision, tokens.longest, task)
    setting = Setting(
        recipe,
        shape,
        tokens,
        task,
        engine,
        strategy,
        precision,
        placement.ranks,
        placement.on_gpu,
        checkpointing,
        config.get("teacher_parameters", 0),
    )
    local, host = placement.ranks // compute.nodes, None if away else machine.host
    needs = {}
    if placement.on_gpu:
        free = sorted((gpu.free_bytes for gpu in placement.candidates), reverse=True)[local - 1]
        memory = memory_of(setting, free)
        rooms = [compute.max_memory, None if away else free - CUDA_CONTEXT * (1 + (placement.ranks > 1))]
        needs["gpu"] = Need(memory.peak, memory.least, min((r for r in rooms if r is not None), default=None))
        on_host = local * (HOST_OF_A_GPU_RANK + memory.offloaded)
        needs["host"] = Need(on_host, on_host, host)
    else:
        memory = memory_of(setting, math.inf if away else machine.host / local)
        peak, least = (local * (HOST_OF_A_CPU_RANK + size) for size in (memory.peak, memory.least))
        needs["host"] = Need(peak, least, host)
    disk = _disk(setting, steps, data) + download
    needs["disk"] = Need(disk, disk, None if compute.host else machine.disk)
    return Fit(setting, memory, steps, needs)


def _changes(fit: Fit, machine: Machine) -> Iterator[list[dict[str, Any]]]:
    """Kinds of change, those that alter the result least first; and of each, the smallest first."""
    recipe, train = fit.setting.recipe, fit.setting.recipe.train
    size, rows = (
        train.per_device_train_batch_size,
        train.per_device_train_batch_size * train.gradient_accumulation_steps,
    )
    if fit.needs["disk"].verdict in ("tight", "no"):
        yield [{"train.save_total_limit": 1}, {"train.save_strategy": "no"}]
    if fit.setting.engine != "fast":
        yield [{"train.gradient_checkpointing": True}]
    yield [
        {"train.per_device_train_batch_size": smaller, "train.gradient_accumulation_steps": rows // smaller}
        for smaller in range(size - 1, 0, -1)
        if rows % smaller == 0
    ]
    if recipe.compute.max_memory and machine.gpus:
        yield [{"compute.max_memory": None}]
    if fit.setting.on_gpu and recipe.compute.slurm is None and not recipe.compute.host:
        counts = range(max(fit.setting.ranks, 2), len(machine.gpus) + 1)
        yield [{"compute.gpus": count, "compute.strategy": "fsdp"} for count in counts]
    if not recipe.lora:
        yield [{"train.optim": "adamw_8bit"}]
    elif not recipe.load_in_4bit:
        yield [{"load_in_4bit": True}]
    yield [
        {"train.max_completion_length" if fit.setting.tokens.sampled else "train.max_length": n}
        for n in (16384, 8192, 4096, 2048, 1024, 512, 256)
        if n < fit.setting.tokens.longest
    ]
    if not recipe.lora:
        yield [{"lora": True}, {"lora": True, "load_in_4bit": True}]


def smallest_change(
    fit: Fit, config: dict[str, Any], data: dict[str, Any] | None, machine: Machine, download: int = 0
) -> dict[str, Any] | None:
    """Overrides with which the recipe fits. A kind of change is tried with the milder ones, then the next."""
    kinds = [kind for kind in _changes(fit, machine) if kind]

    def fits(changes: tuple[dict[str, Any], ...]) -> bool:
        try:
            changed = load_recipe(fit.setting.recipe, {k: v for change in changes for k, v in change.items()})
            result = fit_of(changed, config, data, machine, download)
        except InputError:
            return False  # the changes rule one another out
        return result is not None and result.verdict in ("fits", "unknown")

    for number, kind in enumerate(kinds):
        for change, count in itertools.product(kind, range(3)):
            for milder in itertools.combinations(kinds[:number], count):
                # Only if their strongest forms do it is it worth looking for the mildest that do.
                if fits((*(each[-1] for each in milder), change)):
                    chosen = next(filter(fits, itertools.product(*milder, [change])))
                    return {key: value for each in chosen for key, value in each.items()}
    return None
