"""The `fast` engine: our own step (see worker/fast), in the Transformers training loop."""

import gc
from typing import Any

import psutil
import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

from nbfinetune.data.store.rows import Rows
from nbfinetune.model.loading import DTYPES, load_trainable
from nbfinetune.system import free_host_memory
from nbfinetune.train.arguments import trainer_settings
from nbfinetune.train.engines.fast.batch import PackedBatch, useful_length
from nbfinetune.train.engines.fast.budget import Budget, cut
from nbfinetune.train.engines.fast.late_log import LateLog
from nbfinetune.train.engines.fast.model import FlatModel, choose_ops
from nbfinetune.train.job import Job
from nbfinetune.train.schedule import balance, loss_terms
from nbfinetune.train.steps import WholeSteps

_RETRIES = 8
_EVAL_ROWS_AT_ONCE = 256


def build_trainer(job: Job) -> Any:
    dtype, device = DTYPES[job.plan.precision], job.group.device
    model = load_trainable(job.folder, job.recipe, job.plan, device)
    ops, why_plain = choose_ops(model, dtype, device)
    if why_plain:
        job.log.note(f"`fast` runs without its GPU kernels, and so slower: {why_plain}.")
    arguments = TrainingArguments(**trainer_settings(job.folder, job.recipe, job.plan))
    trainer = FastTrainer(model=model, args=arguments, train_dataset=job.train_rows)
    # The Trainer runs the wrapped model and saves the inner one. Finding it wrapped, it adds no DDP.
    trainer.model_wrapped = FlatModel(model, ops, dtype, device)
    if job.group.size > 1:
        for parameter in trainer.model_wrapped.parameters():
            dist.broadcast(parameter.data, 0)
    return trainer


class FastTrainer(WholeSteps, Trainer):
    model_wrapped: FlatModel
    _budget: Budget | None = None
    _piece_tokens = 0

    def train(self, **options: Any) -> Any:
        self._late_log = LateLog(self)
        self.add_callback(self._late_log)
        return super().train(**options)

    def accumulate(self, model: Any, rows: list[int]) -> torch.Tensor:
        job, flat = self.job, self.model_wrapped
        every = [job.train_rows[index] for index in rows]
        weight = 1 / sum(map(loss_terms, every))
        for tries_left in range(_RETRIES, -1, -1):
            try:
                loss = self._passes(self._own_share(every), weight)
                break
            except torch.OutOfMemoryError:
                if not (tries_left and self._budget):
                    raise
            # Something else has taken memory. No rank has waited for another yet, so just start again.
            flat.zero_grad()
            gc.collect()
            self._set_budget(self._budget.smaller())
        if job.group.size > 1:
            # Data parallelism in one call. The ranks may have made different numbers of passes, or none.
            dist.all_reduce(flat.gradients)
            dist.all_reduce(loss)
        loss *= weight
        self._late_log.note(loss, flat.gradient_norm())
        return loss

    def eval_metrics(self, rows: Rows) -> dict[str, Any]:
        total = terms = 0.0
        for start in range(0, len(rows), _EVAL_ROWS_AT_ONCE):
            own = self._own_share(
                [rows[index] for index in range(start, min(start + _EVAL_ROWS_AT_ONCE, len(rows)))]
            )
            total, terms = total + self._passes(own, None).item(), terms + sum(map(loss_terms, own))
        total, terms = self.job.group.sum(total, terms)
        return {"eval_loss": total / terms}

    def _own_share(self, rows: list[dict]) -> list[dict]:
        """The ranks get equal numbers of tokens, not of rows."""
        group = self.job.group
        return [
            rows[index] for index in balance([len(row["input_ids"]) for row in rows], group.size)[group.rank]
        ]

    def _passes(self, rows: list[dict], weight: float | None) -> torch.Tensor:
        flat, first = self.model_wrapped, self._budget is None
        if first and self.job.plan.device == "cuda":
            self.job.log.phase("compiling")
        flat.take_adapters()
        if first:
            # Measuring runs dropout, which must not shift what a resumed run draws.
            with torch.random.fork_rng([flat.shop.device] if self.job.plan.device == "cuda" else []):
                self._set_budget(Budget.measure(flat, self._free_memory))
        assert self._budget
        loss = torch.zeros((), device=flat.shop.device)
        for chosen in cut([useful_length(row) for row in rows], self._piece_tokens):
            piece = PackedBatch.of([rows[index] for index in chosen], flat.shop.device)
            loss += flat(piece, self._budget.head_chunk, weight, self._budget.recomputed(sum(piece.lengths)))
        if first and weight is not None:
            self.job.log.phase("training")
        return loss

    def _set_budget(self, budget: Budget) -> None:
        self._budget, self._piece_tokens = budget, budget.piece_tokens()

    def _free_memory(self) -> int:
        """What is left for activations, once the optimizer has made its state."""
        job, flat = self.job, self.model_wrapped
        cap = job.recipe.compute.max_memory or 2**62
        if job.plan.device == "cuda":
            torch.cuda.empty_cache()
            room = min(torch.cuda.mem_get_info()[0] - 2**29, cap - torch.cuda.memory_allocated())
            room = int(room * 0.97) - 2**25  # for gaps between allocations
        else:
            room = int(
                min(free_host_memory() // job.group.size, cap - psutil.Process().memory_info().rss) * 0.6
            )
        return max(room - (0 if self.optimizer.state else 2 * flat.gradients.nbytes), 0)
