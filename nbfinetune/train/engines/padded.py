"""The `trl` and `unsloth` engines' passes: the model's own forward, on the recipe's padded batches.

It takes any model, on any device.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers.debug_utils import DebugUnderflowOverflow
from transformers.integrations.liger import apply_liger_kernel
from transformers.integrations.neftune import activate_neftune

from nbfinetune.compat import enable_checkpointing
from nbfinetune.data.store.rows import IGNORED, Example, Row, images_of, rows_of
from nbfinetune.model.loading import rope_switch
from nbfinetune.model.lora_targets import is_router
from nbfinetune.train.cutting import cut_padded
from nbfinetune.train.engines.base import Engine, MicroBatch, micro_batches, token_count
from nbfinetune.train.job import Job

_TOKENS_IN_FP32 = 1024  # whose logits are in fp32 at once


class PaddedEngine(Engine):
    def __init__(self, job: Job, model: Any, arguments: Any) -> None:
        super().__init__(job, model)
        self.module, self.arguments = model, arguments
        model.config.use_cache = arguments.use_cache

    def start(self, wrapped: nn.Module) -> None:
        """Does to the model what Transformers' Trainer would for these arguments."""
        model, arguments = self.model, self.arguments
        if arguments.use_liger_kernel:
            apply_liger_kernel(model, arguments.liger_kernel_config)
        if self.job.plan.gradient_checkpointing and self.job.plan.engine != "unsloth":  # it has its own
            enable_checkpointing(model, arguments)
        if arguments.neftune_noise_alpha is not None:
            activate_neftune(model, arguments.neftune_noise_alpha)
        if "underflow_overflow" in arguments.debug:
            DebugUnderflowOverflow(model)
        if arguments.torch_compile:
            backend, mode = arguments.torch_compile_backend, arguments.torch_compile_mode
            wrapped.compile(backend=backend or "inductor", mode=mode)
        super().start(wrapped)

    def deal(self, examples: list[Example]) -> list[MicroBatch]:
        group, train, plan = self.job.group, self.job.recipe.train, self.job.plan
        size, order = train.per_device_train_batch_size, list(range(len(examples)))
        if not self.model.training:
            size = train.per_device_eval_batch_size or size
            order.sort(key=lambda place: -token_count(examples[place]))  # sorted, they need little padding
        groups = [order[start : start + size] for start in range(0, len(order), size)]
        if train.packing:  # rows still stay apart, so that none can attend to another
            groups = cut_padded(list(map(token_count, examples)), size * plan.pack_length(train))
        if (switch := rope_switch(self.model.config)) < plan.max_length:
            # A short row must not get the positions of a long one that it is batched with.
            long = [any(len(row["input_ids"]) > switch for row in rows_of(one)) for one in examples]
            parts = (
                [place for place in some if long[place] == side] for some in groups for side in (False, True)
            )
            groups = [part for part in parts if part]
        return micro_batches(examples, groups[group.rank :: group.size], -(-len(groups) // group.size))

    def padded(self, rows: list[Row]) -> dict[str, Tensor]:
        """On the right: an encoder reads the first token, and a decoder the last that is not padding."""
        shape = len(rows), max(len(row["input_ids"]) for row in rows)
        ids, mask = np.full(shape, self.job.plan.data["pad_token_id"] or 0), np.zeros(shape, np.int64)
        labels = np.full(shape, IGNORED)
        for place, row in enumerate(rows):
            span = place, slice(len(row["input_ids"]))
            ids[span], mask[span], labels[span] = row["input_ids"], 1, row.get("labels", IGNORED)
        uploaded = self.job.device.upload([ids.ravel(), mask.ravel(), labels.ravel()])
        names = "input_ids", "attention_mask", "labels"
        return {name: tensor.view(shape) for name, tensor in zip(names, uploaded, strict=True)}

    def _log_probs(self, rows: list[Row]) -> list[Tensor]:
        inputs, config = self.padded(rows), self.model.config.get_text_config()
        targets = inputs.pop("labels")[:, 1:]
        options = {"output_router_logits": self.balances} if hasattr(config, "output_router_logits") else {}
        with self.job.autocast():
            options |= self.vision.inputs(inputs["input_ids"], images_of(rows)) if self.vision else {}
            outputs = self.module(**inputs, **options, use_cache=False)
        aux_loss = outputs.get("aux_loss") if self.balances else None
        self.router_loss = (
            None if aux_loss is None else getattr(config, "router_aux_loss_coef", 0.0) * aux_loss
        )
        trained = targets != IGNORED
        logits = outputs.logits[:, :-1][trained]
        del outputs
        chunks = zip(logits.split(_TOKENS_IN_FP32), targets[trained].split(_TOKENS_IN_FP32), strict=True)
        found = [checkpoint(_log_probs, *chunk, self.temperature, use_reentrant=False) for chunk in chunks]
        return list(torch.cat(found).split(trained.sum(1).tolist()))

    def class_logits(self, rows: list[Row]) -> Tensor:
        inputs = self.padded(rows)
        with self.job.autocast():
            return self.module(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits.float()

    @property
    def balances(self) -> bool:
        """Whether a pass has the loss that spreads tokens over the experts."""
        return self.model.training and self._trains_routers

    @cached_property
    def _trains_routers(self) -> bool:
        if self.job.plan.version < 2 or "router_aux_loss_coef" in self.job.recipe.train.passed_through:
            return True
        trained = (name for name, parameter in self.model.named_parameters() if parameter.requires_grad)
        return any(is_router(self.model, name) for name in trained)


def _log_probs(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return -cross_entropy(logits.float() / temperature, targets, reduction="none")
