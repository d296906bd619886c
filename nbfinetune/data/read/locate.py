"""Finds the files, or the hub dataset, that a source names."""

import glob
import json
import re
from pathlib import Path
from typing import Any

from nbfinetune.data.read.images import IMAGE_FILE
from nbfinetune.data.read.splits import files_of_split, no_such_split, split_name, split_word
from nbfinetune.data.rows import Notes, listed
from nbfinetune.errors import InputError
from nbfinetune.recipe.data import Source

KINDS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".arrow", ".feather"], "arrow"),
    **dict.fromkeys([".xlsx", ".xlsm"], "xlsx"),
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
}
_HIDDEN = re.compile(r"(\.|~|__).*")
_NOT_DATA = re.compile(
    r"(readme|licen[sc]e)(\.md|\.txt)?|(dataset_infos?|dataset_dict|state|_.*)\.json", re.I
)


def kind_of(path: Path) -> str | None:
    return KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _is_about_the_data(name: Path) -> bool:
    """A README, or what a library or Spark writes beside the rows."""
    return bool(_NOT_DATA.fullmatch(name.name)) or any(part.startswith("_") for part in name.parts[:-1])


def _saved_dataset(folder: Path, split: str | None) -> list[Path] | None:
    """The files of a folder that `save_to_disk` wrote."""
    try:
        if (index := folder / "dataset_dict.json").exists():
            if (split or "train") not in (names := json.loads(index.read_bytes())["splits"]):
                raise no_such_split(str(folder), split or "train", names)
            return _saved_dataset(folder / (split or "train"), None)
        if not ((folder / "state.json").exists() and (folder / "dataset_info.json").exists()):
            return None
        state = json.loads((folder / "state.json").read_bytes())
        if split not in (None, "train", state.get("_split")):
            raise no_such_split(str(folder), str(split), ["train"])
        return [folder / file["filename"] for file in state["_data_files"]]
    except (KeyError, json.JSONDecodeError) as error:
        raise InputError(f"{folder} is not a whole saved dataset ({error}). Save it again.") from None


def _class_folders(images: dict[Path, Path], source: str, split: str | None) -> list[Path]:
    """Images with no table: each one's folder is its label. A folder above that may name a split."""
    splits = {
        file: split_word(name.parts[0]) if len(name.parts) > 2 else None for file, name in images.items()
    }
    chosen = [file for file in images if (splits[file] or "train") == split_name(split or "train")]
    if not chosen:
        raise no_such_split(source, split or "train", {name or "train" for name in splits.values()})
    if len({file.parent.name for file in chosen}) < 2:
        raise InputError(
            f"{source} has images, but no answers for them. Put each class in a folder of its own, or add a "
            "metadata.csv with the columns file_name, question and answer."
        )
    return chosen


def local_files(source: str, split: str | None, notes: Notes) -> list[Path]:
    path = Path(source)
    if path.is_file():
        if not kind_of(path):
            raise InputError(f"{path}: its name must end in one of {', '.join(KINDS)}, with or without .gz.")
        own = ("train", split_word(path.name))
        if kind_of(path) != "xlsx" and split_name(split or "train") not in own:
            raise InputError(f"{path} is one file and has no split {split!r}. Name that split's own file.")
        return [path]
    if path.is_dir() and (saved := _saved_dataset(path, split)) is not None:
        return saved
    if path.is_dir():
        found = {file: file.relative_to(path) for file in sorted(path.rglob("*")) if file.is_file()}
    else:
        matches = map(Path, sorted(glob.glob(source, recursive=True)))  # noqa: PTH207
        found = {file: Path(file.name) for file in matches if file.is_file()}
    found = {file: name for file, name in found.items() if not any(map(_HIDDEN.fullmatch, name.parts))}
    files = {file: name for file, name in found.items() if kind_of(file) and not _is_about_the_data(name)}
    images = {file: name for file, name in found.items() if IMAGE_FILE.search(file.name)}
    found = {file: name for file, name in found.items() if file not in images}
    if images and not files:
        return _class_folders(images, source, split)
    if not files:
        raise InputError(f"{source} holds no data file. The names must end in {', '.join(KINDS)}.")
    chosen = list(files)
    if path.is_dir() or split:
        documents = {name for name in files.values() if kind_of(name) == "text"}
        wanted = files_of_split(list(files.values()), documents, source, split)
        chosen = [file for file, name in files.items() if name in wanted]
    if not split and (left := [str(found[file]) for file in sorted(found.keys() - set(chosen))]):
        notes.say(f"Not read from {source}, as another split or not data: {listed(left, 5)}.")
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
