"""SFT and DPO as TRL's own trainers compute them, with all of TRL's keys: `engine: trl` and `unsloth`.

The trainer never runs its loop. It gives the loss of one micro-batch at a time.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import trl
from datasets import Dataset
from torch import Tensor
from transformers import AutoTokenizer
from trl.trainer.utils import use_adapter

from nbfinetune.compat import (
    complete_reference_adapter,
    expose_head_bias,
    tell_unsloth_rows_are_cut,
    trl_loss_runs_on,
)
from nbfinetune.data.store.rows import IGNORED, Example, trained_tokens
from nbfinetune.train.engines.base import MicroBatch
from nbfinetune.train.engines.padded import PaddedEngine
from nbfinetune.train.job import Job
from nbfinetune.train.objectives.base import Objective


class _ThisRank:
    """An accelerator that gathers nothing. TRL's metrics would need batches of one size on all ranks."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        if name in ("gather", "gather_for_metrics"):
            return lambda tensor: tensor
        return getattr(self._accelerator, name)


class _WholeLogits:
    """Gives TRL what its Triton head would, where Triton cannot run."""

    def __init__(self, model: Any, heard: list[Tensor], adapter: str | None = None) -> None:
        self._model, self._heard, self._adapter = model, heard, adapter

    def __call__(self, labels: Tensor, fused_lm_head: bool = False, **inputs: Any) -> Any:
        with use_adapter(self._model, self._adapter) if self._adapter else nullcontext():
            outputs = self._model(**inputs)
        if not fused_lm_head:
            return outputs
        targets, chances = labels[:, 1:], outputs.logits[:, :-1].float().log_softmax(-1)
        unused = targets.new_zeros(targets.shape)  # for metrics that we do not report
        log_probs = chances.gather(-1, targets.clamp(min=0)[..., None])[..., 0] * (targets != IGNORED)
        self._heard.append(log_probs.detach().sum(1))
        return SimpleNamespace(
            log_probs=log_probs,
            label_mask=targets != IGNORED,
            log_sum_sq_probs=(2 * chances.detach()).logsumexp(-1),
            aux_loss=outputs.get("aux_loss"),
            entropy=unused,
            mean_logits=unused,
            is_top1=unused.bool(),
        )


class _FromTrainer(Objective):
    engine: PaddedEngine

    def __init__(self, job: Job, engine: PaddedEngine) -> None:
        super().__init__(job, engine)
        self.has_reference = False  # TRL keeps its own
        self._has_triton = trl_loss_runs_on(job.plan.device)
        tokenizer = AutoTokenizer.from_pretrained(
            job.folder.tokenizer, trust_remote_code=job.recipe.trust_remote_code
        )
        expose_head_bias(engine.model)
        self._heard: list[Tensor] = []
        """Each row's log-probability, from each pass that TRL made for the latest loss."""
        engine.model.register_forward_hook(self._hear)
        self._trainer = trainer = self._make_trainer(engine.model, tokenizer)
        trainer.accelerator, self.context = (
            _ThisRank(trainer.accelerator),
            trainer.maybe_activation_offload_context,
        )
        for callback in list(trainer.callback_handler.callbacks):
            trainer.remove_callback(callback)

    def _make_trainer(self, model: Any, tokenizer: Any) -> Any:
        raise NotImplementedError

    def _hear(self, _: Any, __: Any, outputs: Any) -> None:
        if (log_probs := getattr(outputs, "log_probs", None)) is not None:
            self._heard.append(log_probs.detach().float().sum(1))

    def _mean_loss(self, inputs: dict[str, Any]) -> tuple[Tensor, dict[str, float]]:
        """Of one micro-batch alone, with what TRL measured on it."""
        model = self.engine.module if self._has_triton else _WholeLogits(self.engine.module, self._heard)
        self._heard.clear()
        with self.job.autocast(), nullcontext() if self.engine.balances else self._no_router_loss():
            loss = self._trainer.compute_loss(model, inputs)
        self._trainer.log({})
        return loss, {
            name.removeprefix("eval_"): value for name, value in self._trainer.state.log_history.pop().items()
        }

    @contextmanager
    def _no_router_loss(self) -> Iterator[None]:
        """TRL has a switch for that loss, and the model's config has another."""
        config = self.engine.model.config.get_text_config()
        switches = [(self._trainer, "aux_loss_enabled"), (config, "output_router_logits")]
        on = [(owner, name) for owner, name in switches if getattr(owner, name, False)]
        for owner, name in on:
            setattr(owner, name, False)
        yield
        for owner, name in on:
            setattr(owner, name, True)


class Sft(_FromTrainer):
    def _make_trainer(self, model: Any, tokenizer: Any) -> Any:
        job = self.job
        rows = Dataset.from_file(str(job.folder.data / "train.arrow"))
        if "images" in rows.column_names:  # none of these rows has one, but TRL goes by the name
            rows = rows.remove_columns("images")
        if job.plan.engine == "unsloth":
            tell_unsloth_rows_are_cut(rows, job.plan.pack_length(job.recipe.train))
        return trl.SFTTrainer(
            model, args=self.engine.arguments, train_dataset=rows, processing_class=tokenizer
        )

    def terms(self, example: Example) -> int:
        return trained_tokens(example)

    def loss(self, batch: MicroBatch) -> dict[str, Tensor]:
        # Unsloth's collator lays the rows end to end.
        inputs = self._trainer.data_collator(
            [{key: ids.tolist() for key, ids in row.items()} for row in batch.rows]
        )
        device = self.job.device.torch_device
        inputs = {key: value.to(device) if torch.is_tensor(value) else value for key, value in inputs.items()}
        loss, counts = self._mean_loss(inputs)[0], self.on_device(list(map(trained_tokens, batch.rows)))
        # Unsloth's loss tells nothing of single rows.
        is_known = self._heard and self._heard[-1].shape == counts.shape
        return {
            "loss": loss * self.weight(batch),
            "rows": (-self._heard[-1] if is_known else torch.nan) / counts,
        }


class Dpo(_FromTrainer):
    def _make_trainer(self, model: Any, tokenizer: Any) -> Any:
        # For an adapter TRL makes a frozen copy of the adapter alone. The copy's hook is to call this object.
        reference = None
        if not self.job.recipe.lora:
            reference = copy.deepcopy(model, {id(self): self}).requires_grad_(False).eval()
        # Its constructor insists on texts to tokenise, which it then never reads.
        texts = Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
        trainer = trl.DPOTrainer(
            model, reference, self.engine.arguments, train_dataset=texts, processing_class=tokenizer
        )
        complete_reference_adapter(model)
        if not self._has_triton:
            trainer.ref_model = _WholeLogits(reference or model, self._heard, None if reference else "ref")
        return trainer

    def loss(self, batch: MicroBatch) -> dict[str, Tensor]:
        inputs = self.engine.padded(batch.rows[::2] + batch.rows[1::2])  # the chosen, then the rejected
        inputs["completion_mask"] = (inputs.pop("labels") != IGNORED).long()
        loss, measured = self._mean_loss(inputs)
        rewards = {
            "reward_margin": measured["rewards/margins"],
            "reward_accuracy": measured["rewards/accuracies"],
        }
        means = {"loss": loss} | {name: loss.new_tensor(value) for name, value in rewards.items()}
        # Whatever the `loss_type`, a pair's own loss is plain DPO's.
        chosen, rejected = (self._heard[0] - self._heard[-1]).chunk(2)
        rows = -torch.nn.functional.logsigmoid(self.settings["beta"] * (chosen - rejected))
        return {name: mean * self.weight(batch) for name, mean in means.items()} | {"rows": rows}
