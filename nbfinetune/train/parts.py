"""Puts an objective, an engine and a strategy together, and runs the passes of a step over them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Self

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers import enable_full_determinism, set_seed

from nbfinetune.data.store.rows import Example
from nbfinetune.plan.engine import takes_loss_from_trl
from nbfinetune.recipe.tasks import objective_name
from nbfinetune.train.arguments import training_arguments
from nbfinetune.train.engines.base import Engine
from nbfinetune.train.engines.fast.engine import FastEngine
from nbfinetune.train.engines.padded import PaddedEngine
from nbfinetune.train.job import Job
from nbfinetune.train.objectives.base import Objective
from nbfinetune.train.optimizer import learning_rates, make_optimizer
from nbfinetune.train.scorer import Scorer
from nbfinetune.train.strategies.base import Strategy
from nbfinetune.train.strategies.replicated import Replicated

_EVAL_EXAMPLES_AT_ONCE = 256


@dataclass(frozen=True)
class Parts:
    job: Job
    model: Any
    arguments: Any
    objective: Objective
    engine: Engine
    strategy: Strategy
    scorer: Scorer
    learning_rates: Callable[[int], float]

    @classmethod
    def build(cls, job: Job) -> Self:
        """As the run starts. A resume then loads its checkpoint into these."""
        recipe, plan = job.recipe, job.plan
        # cuDNN plans its attention anew for each length of batch, which halves the speed. And torch 2.11
        # reuses a plan for a gradient with other strides, with wrong results.
        torch.backends.cuda.enable_cudnn_sdp(False)
        job.device.limit_memory(recipe.compute.max_memory)

        strategy = _strategy(job)
        model = _part("engines.unsloth").load(job) if plan.engine == "unsloth" else strategy.load()
        head_is_adapted = isinstance(model.get_output_embeddings(), LoraLayer)
        from_trl = takes_loss_from_trl(recipe, plan, head_is_adapted)
        arguments = training_arguments(job.folder, recipe, plan, from_trl)
        engine = FastEngine(job, model) if plan.engine == "fast" else PaddedEngine(job, model, arguments)
        if recipe.train.fp8 and engine.against_fp8:
            job.log.note(f"train.fp8 has no effect in this run: {engine.against_fp8}.", "warning")
        name = objective_name(plan.task, recipe.train)
        objective = getattr(_part(f"objectives.{'trl' if from_trl else name}"), name.title())(job, engine)

        engine.start(strategy.start(model, engine.module, lambda: make_optimizer(model, arguments)))
        scorer = Scorer(job, engine, strategy, objective.has_reference)
        rates = learning_rates(strategy.optimizer, arguments)
        (enable_full_determinism if arguments.full_determinism else set_seed)(arguments.seed)
        return cls(job, model.train(), arguments, objective, engine, strategy, scorer, rates)

    def accumulate(self, examples: list[Example]) -> dict[str, Tensor]:
        """Makes the gradient of these examples' loss, and returns the loss and the other metrics.

        `rows` has each example's own loss, if the objective has such a thing.
        """
        self.objective.begin(examples, self.scorer)
        while True:
            try:
                shares = self._passes(backward=True)
                break
            except torch.OutOfMemoryError:
                if not self.engine.use_less_memory():
                    raise
            # Something else has taken memory. No rank has waited for another yet, so this one starts again.
            self.strategy.zero_grad()
            self.job.device.empty_cache()
        return self.job.group.sum_tensors(shares)

    @torch.no_grad()
    def evaluate(self) -> dict[str, Any]:
        rows, sums, weights = self.job.eval_rows, {}, Counter[str]()  # type: ignore[var-annotated]
        assert rows
        self.model.eval()
        for start in range(0, len(rows), _EVAL_EXAMPLES_AT_ONCE):
            end = min(start + _EVAL_EXAMPLES_AT_ONCE, len(rows))
            self.objective.begin([rows[index] for index in range(start, end)], self.scorer)
            for name, value in self.job.group.sum_tensors(self._passes(backward=False)).items():
                weight = 1 if value.ndim else self.objective.total_terms  # a vector holds counts
                sums[name] = sums.get(name, 0) + value.cpu().double() * weight
                weights[name] += weight
        self.model.train()
        found = {
            name: value.numpy() if value.ndim else value.item() / weights[name]
            for name, value in sums.items()
        }
        return {f"eval_{name}": value for name, value in self.objective.summarise(found).items()}

    def _passes(self, backward: bool) -> dict[str, Tensor]:
        """This rank's share of each metric."""
        sums: dict[str, Tensor] = {}
        batches = self.engine.deal(self.objective.examples)
        for batch in batches:
            with self.objective.context:
                shares = self.objective.loss(batch)
                if (own := shares.pop("rows", None)) is not None and backward:
                    every = own.new_zeros(len(self.objective.examples))
                    shares["rows"] = every.index_copy_(
                        0, self.objective.on_device(batch.places), own.detach()
                    )
                if (router_loss := self.engine.router_loss) is not None:
                    shares["loss"] = shares["loss"] + router_loss * self.objective.weight(batch)
                if batch.is_filler:
                    shares = {name: share * 0 for name, share in shares.items()}
                if backward:
                    self.strategy.backward(shares["loss"], last=batch is batches[-1])
            sums = {name: sums.get(name, 0) + share.detach() for name, share in shares.items()}
        return sums


def _part(name: str) -> Any:
    """Most bring a library that takes seconds to import, so each is imported only if it is used."""
    return import_module(f"nbfinetune.train.{name}")


def _strategy(job: Job) -> Strategy:
    if job.plan.strategy == "ddp":
        return Replicated(job)
    return (
        _part("strategies.fsdp").Fsdp(job)
        if job.plan.strategy == "fsdp"
        else _part("strategies.zero").Zero(job)
    )
