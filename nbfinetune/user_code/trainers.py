"""Gives every Transformers Trainer in the user's code a callback that charts it and stops it.

The callback is added once that code has imported the Trainer. Importing it first would cost seconds in
code that has none, and break Unsloth, which must be imported before it.
"""

import sys
import time
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from nbfinetune.errors import RunError
from nbfinetune.runs.inside import METRIC_NAME, Inside, log, world_size
from nbfinetune.user_code.stopping import Stopped, Stopping


class _AfterImport(MetaPathFinder):
    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec, then = PathFinder.find_spec(name, path) if name == self._name else None, self._then

        class Loader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                then(module)

        if spec and spec.origin:
            spec.loader = Loader(name, spec.origin)
        return spec


def watch_trainers(stopping: Stopping) -> None:
    def add_callback(trainer: Any) -> None:
        trainer.DEFAULT_CALLBACKS.append(_callback(stopping))

    if imported := sys.modules.get("transformers.trainer"):
        add_callback(imported)
    else:
        sys.meta_path.insert(0, _AfterImport("transformers.trainer", add_callback))


def _callback(stopping: Stopping) -> type:
    from transformers import TrainerCallback

    from nbfinetune.compat import accept_numbered_cpu

    accept_numbered_cpu()

    class NbfinetuneCallback(TrainerCallback):
        _before = 0  # the steps of earlier Trainers, after which this one's are drawn
        _stopped = False

        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if args.world_size != world_size():
                raise RunError(
                    f"The Trainer sees {args.world_size} rank(s) of {world_size()}, and would train alone."
                )
            self._before, self._since = max(Inside.step or 0, 0), (time.perf_counter(), state.global_step)
            Inside.start(self._before + state.global_step, self._before + state.max_steps)
            Inside.phase("training")
            saved = any(Path(args.output_dir).glob("checkpoint-*"))
            if saved and not state.global_step and stopping.began_again() and Inside.log:
                Inside.log.note(
                    f"The Trainer starts over, though {args.output_dir} has a checkpoint. To go on from it, "
                    "pass `resume_from_checkpoint` to train().",
                    "warning",
                )

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if stopping.is_wanted() and state.global_step < state.max_steps:
                self._stopped = control.should_training_stop = control.should_save = control.should_log = True
                Inside.phase("stopping")

        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
            if "train_runtime" in logs:  # the summary at the end
                return
            metrics = {
                name: value
                for name, value in logs.items()
                if isinstance(value, int | float) and METRIC_NAME.fullmatch(name)
            }
            if "loss" in metrics:
                (then, step), self._since = self._since, (time.perf_counter(), state.global_step)
                metrics["step_seconds"] = round((self._since[0] - then) / max(state.global_step - step, 1), 5)
            log(self._before + state.global_step, **metrics)

        def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if self._stopped:
                raise Stopped
            Inside.phase("running")

    return NbfinetuneCallback
