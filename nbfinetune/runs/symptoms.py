"""What looks wrong in a run's numbers, in plain words and with what to try. It reads only the latest."""

import itertools
import statistics
from collections.abc import Sequence

from nbfinetune.runs.checkpoints import best_of, whole_checkpoints
from nbfinetune.runs.events import Event, History

HARDWARE_WINDOW = 30  # samples
_ZERO_STEPS = 5
_RISE = 0.02  # of the lowest eval loss; less is noise
_CLEAR_RISE = 0.1  # from one evaluation alone
_STARVED_PERCENT = 40


def symptoms(history: History, hardware: Sequence[Event]) -> dict[str, str]:
    """By kind. `hardware` has the latest HARDWARE_WINDOW samples."""
    latest = [row for row in itertools.islice(reversed(history.rows.values()), 50) if "loss" in row]
    # In GRPO a loss near zero is usual, and the advice about batches would be wrong.
    sampling = any("completions/mean_length" in row for row in latest)
    found = {
        "nan": _not_a_number(latest),
        "zero": None if sampling else _zero(latest),
        "overfitting": _overfitting(history),
        "starved": None if sampling else _starved(history, hardware),
    }
    return {kind: text for kind, text in found.items() if text}


def _not_a_number(latest: list[Event]) -> str | None:
    if not latest or latest[0]["loss"] is not None:
        return None
    return (
        "The loss is NaN: training has diverged. Try a tenth of the learning rate, a warm-up "
        "(train.warmup_ratio: 0.05), or bf16 in place of fp16."
    )


def _zero(latest: list[Event]) -> str | None:
    losses = [row["loss"] for row in latest[:_ZERO_STEPS]]
    if len(losses) < _ZERO_STEPS or any(loss is None or abs(loss) >= 1e-6 for loss in losses):
        return None
    return (
        "The loss is zero, so these steps teach nothing. Either the model knows the rows by heart (train "
        "for fewer steps, or on more data), or the answers are trivial: nbfinetune.preview(recipe) shows "
        "which tokens are trained."
    )


def _overfitting(history: History) -> str | None:
    losses = [(step, history.rows[step].get("eval_loss")) for step in history.evaluated]
    scored = [(step, loss) for step, loss in losses if loss is not None]
    if len(scored) < 3:
        return None
    (best_step, best), (_, before), (_, now) = min(scored, key=lambda pair: pair[1]), *scored[-2:]
    if now - best <= (_RISE if best < before < now else _CLEAR_RISE) * abs(best):
        return None
    if not best_step:
        return (
            f"The eval loss is rising, and is worse than before training ({best:.4g} then, {now:.4g} now). "
            "Try a lower learning rate, and check that the eval rows are like the training rows."
        )
    kept = best_of(whole_checkpoints(history.folder))
    way = (
        f'The best checkpoint is that of step {kept.step:,}: use it with checkpoint="best", or fork from it.'
        if kept
        else "To keep the best checkpoint, set train.load_best_model_at_end: true."
    )
    return (
        f"The run has begun to overfit. The eval loss is rising: {best:.4g} at step {best_step:,}, "
        f"{now:.4g} now. {way} Fewer epochs or more data would help."
    )


def _starved(history: History, hardware: Sequence[Event]) -> str | None:
    # From the second logged step on: loading and compiling leave a GPU idle, rightly.
    trained = (row for row in history.rows.values() if row["step"])
    since = next(itertools.islice(trained, 1, None), {}).get("time")
    samples = [sample for sample in hardware if since and sample["time"] > since]
    if history.phase != "training" or len(samples) < HARDWARE_WINDOW:
        return None
    uses: dict[tuple[int, int], list[float]] = {}
    for sample in samples:
        for gpu in sample.get("gpus") or []:
            if gpu.get("utilization") is not None:
                uses.setdefault((sample.get("node", 0), gpu["index"]), []).append(gpu["utilization"])
    if (idlest := min(map(statistics.median, uses.values()), default=100)) >= _STARVED_PERCENT:
        return None
    return (
        f"The GPU is starved: it works about {round(idlest, -1):.0f}% of the time. Give each step more "
        "tokens (a larger train.per_device_train_batch_size, or train.packing: true), and check that other "
        "programs leave the run a CPU core for each GPU."
    )
