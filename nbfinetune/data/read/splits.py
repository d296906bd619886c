"""Tells from their names which files of a folder are for training, and which are held out."""

import re
from collections.abc import Iterable
from pathlib import Path

from nbfinetune.data.rows import listed
from nbfinetune.errors import InputError

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_ALSO_TOPICS = {"training", "dev", "testing", "evaluation"}  # as the names of documents
_FILLERS = {"data", "dataset", "set", "split", "part", "shard", "of", "v"}


def split_name(name: str) -> str:
    return _SPLITS.get(name, name)


def _words(name: str) -> list[str]:
    stem = re.sub(r"\.\w+(\.gz)?$|-[0-9a-f]{16}(?=\.)", "", name, flags=re.I)
    words = re.findall(r"[a-z]+|[^\W\d_a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", stem).lower())
    return [word for word in words if word not in _FILLERS]


def split_word(name: str) -> str | None:
    """The split that a name mentions anywhere."""
    return next((_SPLITS[word] for word in reversed(_words(name)) if word in _SPLITS), None)


def no_such_split(source: str, split: str, names: Iterable[str]) -> InputError:
    return InputError(f"{source} has no split {split!r}. Set `split:` to one of: {', '.join(sorted(names))}.")


def _splits(names: list[Path], documents: set[Path]) -> tuple[dict[Path, str | None], list[Path]]:
    """Each file's split if its name gives one, and the files whose names may or may not mean it."""
    words = {name: [_words(part) for part in name.parts] for name in names}
    rest = {name: tuple(w for part in words[name] for w in part if w not in _SPLITS) for name in names}
    mentioned = {name: next(filter(None, map(split_word, reversed(name.parts))), None) for name in names}
    kin: dict[tuple[str, ...], set[str | None]] = {}
    for name in names:
        kin.setdefault(rest[name], set()).add(mentioned[name])
    found: dict[Path, str | None] = dict.fromkeys(names)
    doubtful = []
    for name in filter(mentioned.get, names):
        alone = [part[0] for part in words[name] if len(part) == 1 and part[0] in _SPLITS]
        at_an_end = any(word in _SPLITS for part in words[name] for word in (*part[:1], *part[-1:]))
        if len(kin[rest[name]]) > 1:  # sql_train and sql_test, or sql and sql_test
            found[name] = mentioned[name]
        elif alone:
            found[name] = _SPLITS[alone[-1]]
            if name in documents and alone[-1] in _ALSO_TOPICS:
                doubtful.append(name)
        elif at_an_end and name not in documents:
            found[name] = mentioned[name]
            doubtful.append(name)
    return found, doubtful


def files_of_split(names: list[Path], documents: set[Path], source: str, split: str | None) -> set[Path]:
    """`names` are within the source. No test file may end up in training, and no other file be lost."""
    if split and split not in _SPLITS:
        exact = {name for name in names if split in (name.parts[0], name.name.partition(".")[0])}
        if exact:
            return exact
    found, doubtful = _splits(names, documents)
    wanted = split_name(split or "train")
    named = {name for name in names if found[name] == wanted}
    unnamed = {name for name in names if found[name] is None}
    if split is None and len(names) == 1 and doubtful:
        return set(names)
    if split is None and (unclear := sorted(unnamed) if named else doubtful):
        raise InputError(
            f"{source}: it is not clear whether to train on {listed(map(str, unclear), 5)}. "
            f"To train on every file, give a glob: {Path(source) / '**' / '*'}. To leave these out, set "
            "`data.split: train`. Or list the files."
        )
    if chosen := named or (unnamed if wanted == "train" else set()):
        return chosen
    raise no_such_split(source, split or "train", {name or "train" for name in found.values()})
