"""Where the examples of a step come from."""

from typing import Any

from torch import Tensor

from nbfinetune.data.store.rows import Example, images_of
from nbfinetune.train.parts import Parts


class Halt(Exception):
    """Training cannot usefully go on. Every rank raises it together, and what was learned is kept."""

    def __init__(self, reason: str, error: type[Exception] | None) -> None:
        """The run fails with `error`, or with none finishes early."""
        super().__init__(reason)
        self.error = error


class Source:
    """The run's stored rows."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.job = parts, parts.job

    def examples(self, step: int) -> list[Example]:
        plan, examples = self.job.plan, self._stored(step)
        if vision := self.parts.engine.vision:
            vision.reuses = (
                step + plan.steps_per_epoch - (step - plan.first_step) % plan.steps_per_epoch < plan.max_steps
            )
            vision.decode_ahead(images_of(examples + self._stored(step + 1)))
        return examples

    def _stored(self, step: int) -> list[Example]:
        return [self.job.train_rows[index] for index in self.job.schedule.rows(step)]

    def measured(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """What to report of the latest examples, given what their passes found."""
        return metrics

    def after_step(self, step: int) -> None:
        pass

    def evaluate(self, step: int) -> dict[str, Any]:
        if vision := self.parts.engine.vision:
            vision.reuses = step < self.job.plan.max_steps
        return self._evaluate(step)

    def _evaluate(self, step: int) -> dict[str, Any]:
        return self.parts.evaluate()

    def close(self) -> None:
        pass
