"""Finds the files, or the hub dataset, that a source names."""

import glob
import json
import re
from pathlib import Path
from typing import Any

from nbfinetune.data.rows import Notes
from nbfinetune.errors import InputError
from nbfinetune.recipe.data import Source

KINDS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".arrow", ".feather"], "arrow"),
    **dict.fromkeys([".xlsx", ".xlsm"], "xlsx"),
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
}
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_NOT_DATA = re.compile(r"(readme|licen[sc]e|dataset_infos?|dataset_dict|state)(\.\w+)?|[._~].*", re.I)


def kind_of(path: Path) -> str | None:
    return KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _split_of(relative: Path) -> str | None:
    words = re.findall(r"[a-z]+", str(relative).lower())
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)


def _no_such_split(source: str, split: str, names: Any) -> InputError:
    return InputError(f"{source} has no split {split!r}. Set `split:` to one of: {', '.join(sorted(names))}.")


def _saved_dataset(folder: Path, split: str | None) -> list[Path] | None:
    """The files of a folder that `save_to_disk` wrote."""
    try:
        if (index := folder / "dataset_dict.json").exists():
            if (split or "train") not in (names := json.loads(index.read_bytes())["splits"]):
                raise _no_such_split(str(folder), split or "train", names)
            return _saved_dataset(folder / (split or "train"), None)
        if not ((folder / "state.json").exists() and (folder / "dataset_info.json").exists()):
            return None
        state = json.loads((folder / "state.json").read_bytes())
        if split not in (None, "train", state.get("_split")):
            raise _no_such_split(str(folder), str(split), ["train"])
        return [folder / file["filename"] for file in state["_data_files"]]
    except (KeyError, json.JSONDecodeError) as error:
        raise InputError(f"{folder} is not a whole saved dataset ({error}). Save it again.") from None


def _files_of_split(files: dict[Path, Path], source: str, split: str) -> list[Path]:
    """`files` gives each file's name within the source. Test files must not end up in training."""
    named = {path: _split_of(relative) for path, relative in files.items()}
    exact = [path for path, name in files.items() if split in (name.parts[0], name.name.partition(".")[0])]
    if split not in _SPLITS and exact:
        return exact
    wanted = _SPLITS.get(split, split)
    chosen = [path for path, name in named.items() if name == wanted]
    if not chosen and wanted == "train":
        chosen = [path for path, name in named.items() if name is None]
    if not chosen:
        raise _no_such_split(source, split, {name or "train" for name in named.values()})
    return chosen


def local_files(source: str, split: str | None, notes: Notes) -> list[Path]:
    path = Path(source)
    if path.is_file():
        if not kind_of(path):
            raise InputError(f"{path}: its name must end in one of {', '.join(KINDS)}, with or without .gz.")
        own = ("train", _split_of(Path(path.name)) or "train")
        if kind_of(path) != "xlsx" and _SPLITS.get(split or "train") not in own:
            raise InputError(f"{path} is one file and has no split {split!r}. Name that split's own file.")
        return [path]
    if path.is_dir() and (saved := _saved_dataset(path, split)) is not None:
        return saved
    if path.is_dir():
        found = {file: file.relative_to(path) for file in sorted(path.rglob("*")) if file.is_file()}
    else:
        matches = map(Path, sorted(glob.glob(source, recursive=True)))  # noqa: PTH207
        found = {file: Path(file.name) for file in matches if file.is_file()}
    found = {file: name for file, name in found.items() if not any(map(_NOT_DATA.fullmatch, name.parts))}
    files = {file: name for file, name in found.items() if kind_of(file)}
    if not files:
        raise InputError(f"{source} holds no data file. The names must end in {', '.join(KINDS)}.")
    chosen = _files_of_split(files, source, split or "train") if path.is_dir() or split else list(files)
    if not split and (left := [str(found[file]) for file in sorted(found.keys() - set(chosen))]):
        shown = ", ".join(left[:5]) + (f" and {len(left) - 5} more" if len(left) > 5 else "")
        notes.say(f"Not read from {source}, as another split or not data: {shown}. A glob chooses files.")
    return chosen


def hub_dataset(source: Source) -> Any:
    """A `datasets.Dataset` from the hub, or from a local copy of a hub repository."""
    import datasets

    try:
        return datasets.load_dataset(
            source.source, source.config, split=source.split or "train", revision=source.revision
        )
    except Exception as error:  # there is no common base to what the hub, the network and the loaders raise
        cause = str(error.__cause__ or error).strip().rstrip(".")[:600]
        raise InputError(
            f"data: {source.source} is no local file or folder, and did not load as a hub dataset: {cause}. "
            "Check the name, `config`, `split` and `revision`; a private dataset needs `hf auth login`."
        ) from None
