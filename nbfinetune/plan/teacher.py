"""Finds the files of a recipe's `teacher`, and keeps them for as long as the run needs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.plan.hub import ModelFiles, fetch_weights
from nbfinetune.plan.memory.shape import Shape
from nbfinetune.runs.files import link_or_copy, whole_folder
from nbfinetune.runs.folder import RunFolder


@contextmanager
def about_the_teacher() -> Iterator[None]:
    """The hub's errors name the key `model`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"teacher: {str(error).removeprefix('model: ')}") from None


def keep_teacher(folder: RunFolder, teacher: ModelFiles) -> dict[str, Any]:
    """Links what an earlier run made into this one's folder. Returns what the plan keeps."""
    own = {"base": teacher.base if teacher.base != teacher.pretrained else None, "adapter": teacher.adapter}
    with whole_folder(folder.teacher) as draft:
        for name, source in own.items():
            for path in filter(Path.is_file, source.iterdir()) if source else ():
                (draft / name).mkdir(exist_ok=True)
                link_or_copy(path, draft / name / path.name)
    shape = Shape.of(teacher.config())
    facts = {"name": teacher.name, "commit": teacher.commit, "dir": str(teacher.pretrained)}
    return facts | {"parameters": shape.parameters if shape else 0}


def teacher_files(folder: RunFolder, facts: dict[str, Any]) -> tuple[Path, Path | None]:
    """Its weights, which are downloaded if they are missing, and its adapter."""
    base, adapter = folder.teacher / "base", folder.teacher / "adapter"
    with about_the_teacher():
        weights = base if base.is_dir() else fetch_weights(facts["name"], facts["commit"], Path(facts["dir"]))
    return weights, adapter if adapter.is_dir() else None
