"""GRPO's examples: completions that the model samples for a step's prompts, weighted by their rewards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoTokenizer

from nbfinetune.data.store.rows import Example, Row
from nbfinetune.errors import InputError, RunError
from nbfinetune.inference.rollouts import Group, Rollouts, shown
from nbfinetune.inference.teacher import Teacher
from nbfinetune.plan.memory.budget import room_for_activations
from nbfinetune.runs.step_files import append_line
from nbfinetune.system import usable_cores
from nbfinetune.train.advantages import advantages, metrics_of, rewards_of
from nbfinetune.train.parts import Parts
from nbfinetune.train.source import Halt, Source
from nbfinetune.train.stalls import Stalls

_LARGEST_GAP = 0.5  # between the sampler's and the trainer's log-probabilities; rounding gives far less
_EVAL_PROMPTS_AT_ONCE = 256


class OnPolicy(Source):
    """Each rank samples and scores its share of the prompts, and then all ranks have all groups."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        job, teacher = self.job, None
        tokenizer = AutoTokenizer.from_pretrained(
            job.folder.tokenizer, trust_remote_code=job.recipe.trust_remote_code
        )
        if facts := job.plan.data.get("teacher"):
            with job.device.fork_rng():
                teacher = Teacher(
                    job.folder, job.recipe, facts, dtype=job.dtype, device_map={"": job.device.torch_device}
                )
        cores = usable_cores() * job.recipe.compute.nodes // job.group.size
        self._rollouts = Rollouts(job.recipe, job.plan.data, tokenizer, job.plan.max_length, cores, teacher)
        self._settings = self._rollouts.settings
        self._stalls = Stalls(job, self._settings)
        self._groups: list[Group] = []

    def examples(self, step: int) -> list[Example]:
        job, settings = self.job, self._settings
        rows = [(row, (job.recipe.train.seed, step + 1, n)) for n, row in enumerate(super().examples(step))]
        self._groups = groups = self._rolled_out(rows, settings.num_generations, settings.temperature, step)
        gains = advantages(rewards_of(groups), settings.scale_rewards)
        if job.group.rank == 0:
            written = [shown(group, self.parts.engine.vision) for group in groups]
            append_line(job.attempt.rollouts, step + 1, groups=written)
        every = [
            (one, gain)
            for group, own in zip(groups, gains, strict=True)
            for one, gain in zip(group, own, strict=True)
        ]
        counted = [
            (one, gain) for one, gain in every if not (settings.mask_truncated_completions and one.truncated)
        ]
        tokens = sum(len(one.log_probs) for one, _ in counted)
        examples: list[Example] = []
        for one, gain in counted:
            lengths = {
                "dapo": tokens / len(every),
                "grpo": len(one.log_probs),
                "dr_grpo": settings.max_completion_length,
            }
            examples.append(
                one.row()
                | {
                    "advantages": gain - settings.teacher_weight * one.teacher_kl,
                    "sampler_log_probs": one.log_probs,
                }
                | {"weight": 1 / (lengths[settings.loss_type] * len(every))}
            )
        # One with no advantage has no gradient either, and needs no pass. A step needs at least one.
        first = every[0][0]
        nothing = {
            "advantages": np.zeros(len(first.log_probs)),
            "sampler_log_probs": first.log_probs,
            "weight": 0.0,
        }
        return [one for one in examples if settings.beta or one["advantages"].any()] or [
            first.row() | nothing
        ]

    def measured(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        if (gap := float(metrics["sampling/gap"])) > _LARGEST_GAP:
            raise Halt(
                f"Sampling and training disagree about the tokens' log-probabilities, by {gap:.2f} on "
                "average, so they do not run the same model. Try `engine: trl`, and please report this.",
                RunError,
            )
        found = metrics_of(self._groups, bool(self.job.plan.data["tools"]))
        found["tokens"] = sum(
            len(group[0].prompt) + sum(len(one.ids) for one in group) for group in self._groups
        )
        return dict(zip(found, metrics["loss"].new_tensor(list(found.values())), strict=True)) | metrics

    def after_step(self, step: int) -> None:
        self._stalls.after_step(step, self._groups)

    def _evaluate(self, step: int) -> dict[str, Any]:
        """Greedy answers; or samples if there is only a teacher, since a KL estimate needs those."""
        job, groups = self.job, []
        assert job.eval_rows
        temperature = 0.0 if self._rollouts.has_rewards else self._settings.temperature
        for start in range(0, len(job.eval_rows), _EVAL_PROMPTS_AT_ONCE):
            places = range(start, min(start + _EVAL_PROMPTS_AT_ONCE, len(job.eval_rows)))
            groups += self._rolled_out(
                [(job.eval_rows[n], (job.recipe.train.seed, 0, n)) for n in places], 1, temperature, step
            )
        found = metrics_of(groups, bool(job.plan.data["tools"]))
        if not self._rollouts.has_rewards:
            found["loss"] = found["teacher_kl"]
        elif "reward" not in found:
            raise Halt(
                "No held-out answer got a reward: the functions gave None or NaN, or ran out of time.",
                RunError,
            )
        return {f"eval_{name}": value for name, value in found.items()}

    def close(self) -> None:
        self._rollouts.close()

    def _rolled_out(
        self, rows: Sequence[tuple[Row, tuple[int, ...]]], count: int, temperature: float, step: int
    ) -> list[Group]:
        job, group, problem, own = self.job, self.job.group, None, []
        with self._sampling() as room:
            try:
                with job.autocast():
                    own = self._rollouts.sample(
                        self.parts.model,
                        rows[group.rank :: group.size],
                        count,
                        temperature,
                        room,
                        vision=self.parts.engine.vision,
                        token_step=self.parts.engine.token_step(),
                    )
                self._rollouts.score(own, step, job.plan.max_steps)
            except InputError as error:
                problem = str(error)
            every = group.gather_objects((own, problem))
        for problem in filter(None, (problem for _, problem in every)):
            raise Halt(problem, InputError)
        return [every[n % group.size][0][n // group.size] for n in range(len(rows))]

    @contextmanager
    def _sampling(self) -> Iterator[int]:
        """Gives the memory that sampling may take."""
        job, parts = self.job, self.parts
        parts.model.eval()
        with parts.strategy.gathered():
            self._meet()
            parts.engine.release()
            yield room_for_activations(
                *job.device.memory(job.group.size), job.recipe.compute.max_memory, job.device.on_gpu
            )
            self._meet()
        parts.model.train()

    def _meet(self) -> None:
        """A short pass on all ranks. FSDP gathers weights in it, and prefetches by the latest pass."""
        if self.job.plan.strategy == "fsdp":
            ids = np.zeros(2, np.int64)
            self.parts.scorer.token_log_probs([{"input_ids": ids, "labels": ids}])
