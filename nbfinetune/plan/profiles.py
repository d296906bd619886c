"""Named profiles: files of `compute:` keys that a site or a user writes once."""

import os
from pathlib import Path
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.recipe import Compute, Recipe
from nbfinetune.recipe.function import compute_of
from nbfinetune.recipe.load import given_keys, read_keys
from nbfinetune.runs.folder import home

_MERGED_BY_KEY = ("slurm", "env", "container")


def _folders() -> list[Path]:
    """The site's, then the user's, which wins."""
    return [Path(os.environ.get("NBFINETUNE_PROFILES") or "/etc/nbfinetune/profiles"), home() / "profiles"]


def profiles() -> dict[str, Path]:
    return dict(sorted({path.stem: path for folder in _folders() for path in folder.glob("*.yaml")}.items()))


def read_profile(name: str) -> Compute:
    known = profiles()
    if name not in known:
        site, own = _folders()
        hint = f"Choose one of {', '.join(known)}, or write" if known else "Write"
        raise InputError(f"compute.profile: there is no {name!r} in {own} or {site}. {hint} {name}.yaml.")
    keys = read_keys(known[name])
    try:
        compute = Recipe(model="any", data="any", compute=keys).compute
    except InputError as error:
        raise InputError(f"In the profile {known[name]}: {error}") from None
    if compute.profile:
        raise InputError(f"The profile {known[name]} names another profile. Copy that one's keys into it.")
    return compute


def with_profile(recipe: Recipe) -> Recipe:
    """The recipe with its profile's keys written out, so that a later edit of the file changes no run."""
    return (
        recipe.model_copy(update={"compute": written_out(recipe.compute)})
        if recipe.compute.profile
        else recipe
    )


def written_out(compute: Compute) -> Compute:
    if compute.profile is None:
        return compute
    site, own = given_keys(read_profile(compute.profile)), given_keys(compute)
    del own["profile"]
    return overlaid(site, own)


def overlaid(site: dict[str, Any], own: dict[str, Any]) -> Compute:
    """The keys of both, where the second's win."""
    if own.get("processes") and site.get("gpus"):
        del site["gpus"]
    if own.get("gpus"):
        site.pop("processes", None)
    for key in _MERGED_BY_KEY:
        if site.get(key) and isinstance(own.get(key), dict):
            own[key] = site[key] | (
                given_keys(compute_of({key: own[key]}))[key] if key == "slurm" else own[key]
            )
    return compute_of(site | own)
