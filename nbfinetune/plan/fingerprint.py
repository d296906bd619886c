"""Notices that a model's folder has changed since a run began. A hub model has its commit for that."""

import json
import threading
from contextlib import suppress
from pathlib import Path

import xxhash

from nbfinetune.errors import InputError
from nbfinetune.plan.model_config import language_config
from nbfinetune.plan.plan import Plan
from nbfinetune.runs.files import read_json, write_text
from nbfinetune.runs.home import private_folder

_NO_PART_OF_THE_MODEL = ("transformers_version", "_name_or_path", "use_cache", "adapter_config")
_SHOWN = 3
_PIECE = 1 << 25  # large, since after each a thread waits for the GIL


def weight_files(folder: Path) -> list[Path]:
    """Those that Transformers would load. None unless all are there."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = None if (folder / name).is_file() else read_json(folder / f"{name}.index.json")
        files = [folder / shard for shard in (sorted(set(index["weight_map"].values())) if index else [name])]
        if all(map(Path.is_file, files)):
            return files
    return []


def _digest(path: Path) -> str:
    """Of the contents, so that a copy is the same model. A file is read again only once it is touched."""
    stat = path.stat()
    stamp = path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    kept = private_folder("cache") / "digests" / xxhash.xxh3_128_hexdigest(repr(stamp).encode())
    if kept.is_file():
        return kept.read_text()
    hashed, piece = xxhash.xxh3_128(), memoryview(bytearray(_PIECE))
    with path.open("rb") as file:
        while size := file.readinto(piece):
            hashed.update(piece[:size])
    digest = hashed.hexdigest()
    with suppress(OSError):
        kept.parent.mkdir(exist_ok=True)
        write_text(kept, digest)
    return digest


def read_ahead(folder: Path) -> threading.Thread:
    """Starts on the digests, for `fingerprint` to find. That is left to report what cannot be read."""

    def read() -> None:
        with suppress(OSError, ValueError, KeyError):
            for path in weight_files(folder):
                _digest(path)

    (thread := threading.Thread(target=read, daemon=True)).start()
    return thread


def fingerprint(folder: Path) -> dict[str, dict]:
    config = language_config(read_json(folder / "config.json") or {})
    return {
        "weights": {path.name: _digest(path) for path in weight_files(folder)},
        "config": {key: value for key, value in config.items() if key not in _NO_PART_OF_THE_MODEL},
    }


def check_model_unchanged(plan: Plan) -> None:
    """Weights that are gone altogether are left to whoever needs them."""
    folder = Path(plan.model_dir)
    if not (then := plan.model_fingerprint) or not (now := fingerprint(folder))["weights"]:
        return
    changes = [
        f"{name} has other contents" if name in now["weights"] else f"{name} is no longer what is loaded"
        for name, digest in then["weights"].items()
        if now["weights"].get(name) != digest
    ]
    changes += [
        f"{key} in config.json was {json.dumps(value)[:80]}"
        for key, value in then["config"].items()
        if now["config"].get(key) != value
    ]
    if changes:
        more = f"; and {len(changes) - _SHOWN} more" if len(changes) > _SHOWN else ""
        raise InputError(
            f"model: {folder} has changed since the run began: {'; '.join(changes[:_SHOWN])}{more}. "
            "What the run has learned belongs to the earlier model. Put that back, or start a new run."
        )
