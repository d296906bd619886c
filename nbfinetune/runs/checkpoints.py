"""Which checkpoints are whole. They are written in place, so only our marker proves it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from nbfinetune.errors import InputError
from nbfinetune.runs.files import flush_to_disk, read_json, write_json
from nbfinetune.runs.folder import RunFolder

MARKER = "complete.json"
TRAINER_STATE = "trainer_state.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    eval_loss: float | None
    """Lower is better: for a run with a reward, it is minus the eval reward."""


def checkpoint_path(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"checkpoint-{step}"


def mark_complete(checkpoint: Checkpoint) -> None:
    """Call it once every rank has written its part."""
    flush_to_disk(checkpoint.path)
    files = filter(Path.is_file, checkpoint.path.rglob("*"))
    sizes = {str(path.relative_to(checkpoint.path)): path.stat().st_size for path in files}
    sizes.pop(MARKER, None)
    marker = {"step": checkpoint.step, "eval_loss": checkpoint.eval_loss, "files": sizes}
    write_json(checkpoint.path / MARKER, marker)
    flush_to_disk(checkpoint.path / MARKER)  # before an older checkpoint is removed


def whole_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """Oldest first. One that has lost a file since it was marked does not count."""
    found = []
    for path in folder.checkpoints.glob("checkpoint-*"):
        marker = read_json(path / MARKER)
        if marker and all(_size(path / name) == size for name, size in marker["files"].items()):
            found.append(Checkpoint(path, marker["step"], marker["eval_loss"]))
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def best_of(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    scored = [checkpoint for checkpoint in checkpoints if checkpoint.eval_loss is not None]
    return min(scored, key=lambda checkpoint: checkpoint.eval_loss or 0.0, default=None)


def prune(folder: RunFolder, keep: int | None) -> None:
    """Removes all but the latest `keep` and the best, and whatever a crash left half written."""
    whole = whole_checkpoints(folder)
    kept = {checkpoint.path for checkpoint in [*whole[-(keep or len(whole)) :], best_of(whole)] if checkpoint}
    for path in set(folder.checkpoints.glob("checkpoint-*")) - kept:
        (path / MARKER).unlink(missing_ok=True)
        shutil.rmtree(path, ignore_errors=True)  # NFS keeps a file that is open; the next call tries again


def choose_checkpoint(folder: RunFolder, kept: list[Checkpoint], wanted: int | str) -> Checkpoint:
    if not kept:
        where = " They stay on the host that trained it." if folder.remote.exists() else ""
        raise InputError(f"The run {folder.name} has no checkpoint here.{where}")
    choices: dict[int | str, Checkpoint | None] = {checkpoint.step: checkpoint for checkpoint in kept}
    if chosen := (choices | {"last": kept[-1], "best": best_of(kept)}).get(wanted):
        return chosen
    if wanted == "best":
        raise InputError(f"The run {folder.name} has no best checkpoint, since it measured no eval loss.")
    raise InputError(
        f"The run {folder.name} has no checkpoint {wanted!r}. Give last, best, or one of the steps "
        f"{', '.join(map(str, choices))}. `train.save_steps` and `save_total_limit` set which a run keeps."
    )
