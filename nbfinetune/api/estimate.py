"""Will it fit? Told before launch, from the model's config and, if asked, the data's lengths."""

import math
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from nbfinetune.api.finetune import recipes_of
from nbfinetune.api.preview import preview
from nbfinetune.api.standings import shown
from nbfinetune.errors import InputError
from nbfinetune.plan.fit import Fit, Machine, Need, fit_of, smallest_change
from nbfinetune.plan.hub import fetch_config
from nbfinetune.plan.memory.shape import Shape
from nbfinetune.plan.memory.usage import GIB
from nbfinetune.plan.teacher import about_the_teacher
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.load import RecipeLike, load_recipe
from nbfinetune.runs.disk import existing, free_disk
from nbfinetune.runs.folder import home

_LABELS = {"gpu": "Memory per GPU", "host": "Host memory", "disk": "Disk"}
_VERDICTS = {
    "fits": "It fits.",
    "tight": "It may not fit: it needs within a tenth of what is free.",
    "no": "It does not fit.",
    "unknown": "Whether it fits cannot be seen from here: compare these with the nodes that will run it.",
}


def size_text(size: float) -> str:
    if size < GIB:
        return f"{size / 2**20:.0f} MiB" if size >= 2**20 else f"{math.ceil(size / 2**10)} KiB"
    return f"{size / GIB:,.{int(size < 100 * GIB)}f} GiB"


def count_text(count: int) -> str:
    return next(
        (f"{count / unit:.3g}{name}" for unit, name in ((1e9, "B"), (1e6, "M")) if count >= unit),
        f"{count:,}",
    )


@dataclass(frozen=True, repr=False)
class Estimate:
    fits: bool | None
    """None if it is too close to tell, or the machine is another."""
    parameters: int
    trainable_parameters: int
    steps: int | None
    """None if they depend on data that was not read."""
    gpu_memory_gib: float | None
    """The most that torch will allocate on each GPU. None on a CPU."""
    host_memory_gib: float
    disk_gib: float
    change: dict[str, Any] | None
    """If it does not fit: the smallest change that would, by dotted key."""
    _fit: Fit
    _notes: list[str]

    def _lines(self) -> list[tuple[str, str, Need | None]]:
        share = self.trainable_parameters / self.parameters
        trained = f"{count_text(self.trainable_parameters)} of {count_text(self.parameters)} ({share:.2%})"
        lines: list[tuple[str, str, Need | None]] = [("Trainable", trained.replace("100.00%", "all"), None)]
        lines += [("Steps", f"{self.steps:,}", None)] if self.steps else []
        for key, need in self._fit.needs.items():
            text = size_text(need.peak) + (
                "" if need.room is None else f" of the {size_text(max(need.room, 0))} free"
            )
            if need.least < 0.9 * need.peak:
                text += f"; can do with {size_text(need.least)}"
            lines.append((_LABELS[key], text, need))
        return lines

    def _sentences(self) -> list[str]:
        verdict = [_VERDICTS[self._fit.verdict]]
        if self.change:
            verdict.append(f"It would with {', '.join(f'{k}: {_value(v)}' for k, v in self.change.items())}.")
        elif self._fit.needs["disk"].verdict == "no":
            verdict.append(f"Free some space under {home()}, or set NBFINETUNE_HOME to a larger disk.")
        elif self._fit.verdict == "no":
            verdict.append("No setting is enough: choose a smaller model.")
        return [" ".join(verdict), *self._notes]

    def __repr__(self) -> str:
        return "\n".join([*(f"{label:<16}{text}" for label, text, _ in self._lines()), *self._sentences()])

    def _repr_html_(self) -> str:
        cells = []
        for label, text, need in self._lines():
            meter = ""
            if need and need.room is not None:
                used = min(need.peak / max(need.room, 1), 1)
                meter = f' <meter class="nbf-{need.verdict}" value="{used:.3f}" title="{label}"></meter>'
            cells.append(f"<div><b>{label}</b> <span>{text}</span>{meter}</div>")
        verdict, *notes = map(escape, self._sentences())
        return (
            f'<div class="nbf-estimate nbf-{self._fit.verdict}">'
            f"<p><strong>{verdict}</strong> {' '.join(notes)}</p>"
            f'<div class="nbf-needs">{"".join(cells)}</div></div>'
        )


def _value(value: Any) -> str:
    return "null" if value is None else shown(value)


def estimate(recipe: RecipeLike, *, read_data: bool = True) -> Estimate:
    """Trainable parameters, memory, steps and disk, and whether they fit. It downloads no weights.

    Without `read_data` it is instant, and takes every row to have `train.max_length` tokens, or 2,048.
    Of a sweep it describes the run that needs most.
    """
    loaded = load_recipe(recipe)
    return estimate_with(loaded, vars(preview(recipes_of(loaded)[0], limit=0)) if read_data else None)


def estimate_with(
    recipe: Recipe, data: dict[str, Any] | None, machine: Machine | None = None, advice: str = ""
) -> Estimate:
    machine, recipes, found = machine or Machine.here(), recipes_of(recipe), []
    configs = {model: fetch_config(*model) for model in {(each.model, each.revision) for each in recipes}}
    for each in recipes:
        config, missing_from = configs[each.model, each.revision]
        if each.teacher:
            with about_the_teacher():
                shape = Shape.of(fetch_config(each.teacher)[0])
            config = config | {"teacher_parameters": shape.parameters if shape else 0}
        if not (fit := fit_of(each, config, data, machine)):
            raise InputError(f"model: the config of {each.model} does not tell its size.")
        download = _download(fit, config, missing_from) if missing_from and not each.compute.host else 0
        found.append((fit_of(each, config, data, machine, download) or fit, config, download))
    fit, config, download = max(found, key=lambda one: (one[0].verdict == "no", one[0].memory.least))
    notes = [f"That is for the heaviest of the {len(recipes)} runs."] if recipe.sweep else []
    if not data:
        notes.append(f"Counted as if every row had {fit.setting.tokens.longest:,} tokens{advice}.")
    gib = {key: round(need.peak / GIB, 3) for key, need in fit.needs.items()}
    return Estimate(
        fits={"fits": True, "no": False}.get(fit.verdict),
        parameters=fit.setting.shape.parameters,
        trainable_parameters=fit.setting.trainable,
        steps=fit.steps,
        gpu_memory_gib=gib.get("gpu"),
        host_memory_gib=gib["host"],
        disk_gib=gib["disk"],
        change=smallest_change(fit, config, data, machine, download)
        if fit.verdict in ("tight", "no")
        else None,
        _fit=fit,
        _notes=notes,
    )


def _download(fit: Fit, config: dict[str, Any], cache: Path) -> int:
    """What the weights will take of the runs' disk. A cache on another disk is checked here."""
    size = fit.setting.shape.parameters * (
        4 if "32" in str(config.get("dtype") or config.get("torch_dtype") or 32) else 2
    )
    if existing(cache).stat().st_dev == existing(home()).stat().st_dev:
        return size
    if size > (free := free_disk(cache)):
        raise InputError(
            f"model: its weights take {size_text(size)}, and the hub's cache has {size_text(free)} free. "
            "Free some space, or set HF_HOME to a larger disk."
        )
    return 0
