"""Mixins that hand a Trainer one whole optimizer step at a time. They use its public hooks only."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from nbfinetune.data.store.rows import Rows
from nbfinetune.model.loading import rope_switch
from nbfinetune.model.lora_targets import is_router
from nbfinetune.train.job import Job
from nbfinetune.train.schedule import loss_terms

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    # Which Trainer this is mixed into depends on the engine: Unsloth brings its own.
    _Base = object


def _longest_side(row: dict[str, Any]) -> int:
    return max(len(side["input_ids"]) for side in (row.values() if "chosen" in row else [row]))


class WholeSteps(_Base):
    """To the Trainer the run is one epoch, and a batch is a step's number."""

    job: Job

    def get_train_dataloader(self) -> DataLoader:
        steps: Any = range(self.job.plan.max_steps)
        # Its own generator, or starting the loader would draw from the one that dropout uses.
        return DataLoader(steps, collate_fn=lambda batch: {"step": batch[0]}, generator=torch.Generator())

    def training_step(
        self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> torch.Tensor:
        return self.accumulate(model, self.job.schedule.rows(inputs["step"]))

    def accumulate(self, model: Any, rows: list[int]) -> torch.Tensor:
        """Leaves on every rank the gradient of these rows' mean loss, to which the results average."""
        raise NotImplementedError

    def eval_metrics(self, rows: Rows) -> dict[str, Any]:
        """`eval_loss` over all ranks, with each token counted once, and whatever else the task measures."""
        raise NotImplementedError

    def evaluate(self, *_: Any, **__: Any) -> dict[str, Any]:
        assert self.job.eval_rows
        self.job.log.phase("evaluating")
        began = time.monotonic()
        self.model.eval()
        metrics = self.eval_metrics(self.job.eval_rows) | {"eval_runtime": time.monotonic() - began}
        self.log({key: value for key, value in metrics.items() if isinstance(value, int | float)})
        self.model.train()
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        # The Trainer has no public hook for this, and would read an adapter onto the first GPU on every rank.
        if self.job.recipe.lora:
            self.model.load_adapter(checkpoint, "default", is_trainable=True, torch_device="cpu")
        else:
            super()._load_from_checkpoint(checkpoint, model)

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """TRL would write one beside the checkpoints at every save."""


class MicroBatches(WholeSteps):
    """Runs a step as the Trainer's own forward and backward passes, over the recipe's batches."""

    _weight = 1.0

    def own_batches(self, rows: Rows, indices: Sequence[int], size: int) -> list[tuple[list[dict], bool]]:
        """This rank's batches, each with whether it counts.

        Every rank must make the same number of passes. One that is a batch short repeats a row that
        does not count.
        """
        group, train = self.job.group, self.job.recipe.train
        if train.packing:
            room = size * self.job.plan.pack_length(train)
            # Rows stay apart, so that none can attend to another. Sorted, they need little padding.
            batches: list[list[int]] = []
            for index in sorted(indices, key=lambda index: -rows.lengths[index]):
                if not batches or (len(batches[-1]) + 1) * rows.lengths[batches[-1][0]] > room:
                    batches.append([])
                batches[-1].append(index)
        else:
            batches = [list(indices[start : start + size]) for start in range(0, len(indices), size)]
        if (switch := rope_switch(self.model.config)) < self.job.plan.data["longest"]:
            # A short row must not get the positions of a long one that it is batched with.
            long = {index for index in indices if _longest_side(rows[index]) > switch}
            parts = ([i for i in batch if (i in long) == side] for batch in batches for side in (False, True))
            batches = [part for part in parts if part]
        own = [([rows[index] for index in batch], True) for batch in batches[group.rank :: group.size]]
        if len(own) * group.size < len(batches):
            own.append(([rows[indices[0]]], False))
        return own

    def eval_batches(self, rows: Rows) -> list[tuple[list[dict], bool]]:
        train = self.job.recipe.train
        by_length = sorted(range(len(rows)), key=lambda index: -rows.lengths[index])
        return self.own_batches(
            rows, by_length, train.per_device_eval_batch_size or train.per_device_train_batch_size
        )

    def collate(self, batch: list[dict]) -> Any:
        lists = [
            {key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()}
            for row in batch
        ]
        return self.data_collator(lists)

    def accumulate(self, model: Any, rows: list[int]) -> torch.Tensor:
        job = self.job
        terms = sum(loss_terms(job.train_rows[index]) for index in rows)
        batches = self.own_batches(job.train_rows, rows, job.recipe.train.per_device_train_batch_size)
        loss = torch.zeros((), device=self.args.device)
        for number, (batch, counts) in enumerate(batches, 1):
            # DDP averages the ranks' gradients, hence the number of ranks.
            self._weight = counts * sum(map(loss_terms, batch)) / terms * job.group.size
            loss += self.backward_pass(model, self.collate(batch), last=number == len(batches))
        self._weight = 1.0
        return loss

    def backward_pass(self, model: Any, inputs: Any, last: bool) -> torch.Tensor:
        """One batch, forward and backward. Returns its weighted loss."""
        self.accelerator.sync_gradients = last
        with contextlib.nullcontext() if last else self.accelerator.no_sync(model):
            return super(WholeSteps, self).training_step(model, inputs)

    def mean_loss(self, model: Any, inputs: Any, return_outputs: bool) -> Any:
        """Of one batch alone. Trainers and models count a step's tokens differently, so we weigh it."""
        return super().compute_loss(model, inputs, return_outputs=return_outputs)

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
        with contextlib.nullcontext() if self.model.training and self._balances else self._no_router_loss():
            result = self.mean_loss(model, inputs, return_outputs)
        return result if return_outputs else result * self._weight

    @cached_property
    def _balances(self) -> bool:
        """Whether training adds the loss that spreads tokens over the experts. Only a router can learn it."""
        if self.job.plan.version < 2 or "router_aux_loss_coef" in self.job.recipe.train.passed_through:
            return True
        trained = (name for name, parameter in self.model.named_parameters() if parameter.requires_grad)
        return any(is_router(self.model, name) for name in trained)

    @contextlib.contextmanager
    def _no_router_loss(self) -> Iterator[None]:
        """TRL has a switch for that loss, and the model's config has another."""
        switches = [(self, "aux_loss_enabled"), (self.model.config.get_text_config(), "output_router_logits")]
        on = [(owner, name) for owner, name in switches if getattr(owner, name, False)]
        for owner, name in on:
            setattr(owner, name, False)
        try:
            yield
        finally:
            for owner, name in on:
                setattr(owner, name, True)

    def eval_metrics(self, rows: Rows) -> dict[str, Any]:
        total = terms = 0.0
        for batch, counts in self.eval_batches(rows):
            mean = self.prediction_step(self.model, self.collate(batch), prediction_loss_only=True)[0]
            count = counts * sum(map(loss_terms, batch))
            total, terms = total + mean.item() * count, terms + count
        total, terms = self.job.group.sum(total, terms)
        return {"eval_loss": total / terms}
