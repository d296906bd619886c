"""The `fast` engine: rows end to end with no padding, in micro-batches that are as large as memory allows."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbfinetune.data.store.rows import IGNORED, Example, Row, rows_of
from nbfinetune.inference.slots import TokenStep
from nbfinetune.model.loading import rope_switch
from nbfinetune.plan.fast_support import ADA, AMPERE, fuses
from nbfinetune.plan.hardware.compiler import triton_obstacle
from nbfinetune.plan.memory.budget import MemoryBudget, Savings, room_for_activations
from nbfinetune.plan.memory.usage import sharded_budget
from nbfinetune.plan.model_config import language_config
from nbfinetune.runs.checkpoints import whole_checkpoints
from nbfinetune.train.cutting import balance, cut, cut_padded, cut_sharing
from nbfinetune.train.device import Device
from nbfinetune.train.engines.base import Engine, MicroBatch, micro_batches, token_count
from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.batch import PackedBatch, useful_length
from nbfinetune.train.engines.fast.fused import FusedDecoder
from nbfinetune.train.engines.fast.head import Head
from nbfinetune.train.engines.fast.stock import StockDecoder
from nbfinetune.train.job import Job

_RETRIES = 8
_Passes = list[tuple[list[int], int]]
"""For each of a rank's passes: its examples' places, and its tokens."""


def choose_ops(dtype: torch.dtype, device: Device, head_dim: int = 0) -> tuple[ModuleType, str | None]:
    """The Triton kernels where they can run; on a GPU where they cannot, also the reason."""
    if not device.on_gpu:
        return plain, None
    if dtype == torch.float32:
        return plain, "they compute in 16 bits only"
    if obstacle := triton_obstacle():
        return plain, obstacle
    if device.capability < AMPERE:
        return import_module("nbfinetune.train.engines.fast.turing"), None
    kernels = import_module("nbfinetune.train.engines.fast.kernels")
    if head_dim and not kernels.takes_head(device.torch_device, head_dim):
        return plain, f"they do not take attention heads of {head_dim} on this GPU"
    return kernels, None


class _Root(nn.Module):
    """The model's layers, and a pass over them as one call: a strategy gathers the head's weights for it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        for name, child in model.named_children():
            self.add_module(name, child)

    def forward(self, one_pass: Callable[[], Tensor]) -> Tensor:
        return one_pass()


class FastEngine(Engine):
    def __init__(self, job: Job, model: Any) -> None:
        super().__init__(job, model)
        self._config = language_config(model.config.to_dict())
        self.module, self._sharded = _Root(model), job.plan.strategy != "ddp"
        self._fused = fuses(self._config) and not self._sharded
        # A model's own layers choose their attention one by one.
        head_dim = model.get_decoder().layers[0].self_attn.head_dim if self._fused else 0
        self._ops, why_plain = choose_ops(job.dtype, job.device, head_dim)
        self.against_fp8 = self._against_fp8()
        fp8 = job.recipe.train.fp8 and not self.against_fp8
        self._decoder: FusedDecoder | StockDecoder = (
            FusedDecoder(model, self._ops, job.dtype, job.device, fp8)
            if self._fused
            else StockDecoder(model, self._ops, job.dtype, job.device, self.vision, job.plan.strategy, fp8)
        )
        self._note_slow(why_plain)
        self._budget = self._estimated_budget() if self._sharded else None
        self._retries = self._longest_pass = self._rounds = 0
        self._token_step: TokenStep | None = None

    def _against_fp8(self) -> str | None:
        if self.job.device.capability < ADA:
            return "it needs an H100, an RTX 40 or a newer GPU"
        if self._sharded:
            return "it does not work with sharding"
        return (
            "it needs bf16 and the GPU kernels"
            if self._ops is plain or self.job.dtype != torch.bfloat16
            else None
        )

    def deal(self, examples: list[Example]) -> list[MicroBatch]:
        group = self.job.group
        self._get_ready()
        self._decoder.take_adapters()
        self._budget = self._budget or self._measured_budget()
        ranks = range(group.size) if self._sharded else [group.rank]
        every = (self._cut_trees if self._as_trees else self._cut_rows)(
            examples, ranks, self._budget.batch_tokens
        )
        if not self._sharded:
            return micro_batches(examples, [places for places, _ in every[0]], 1)
        # Sharded ranks run each pass together, and so must make as many, and recompute the same layers.
        self._longest_pass = max(tokens for passes in every for _, tokens in passes)
        return micro_batches(examples, [places for places, _ in every[group.rank]], max(map(len, every)))

    def _cut_rows(self, examples: list[Example], ranks: Iterable[int], most_tokens: int) -> list[_Passes]:
        lengths = [sum(useful_length(self._with_labels(row)) for row in rows_of(one)) for one in examples]
        # The ranks get equal numbers of tokens, not of rows.
        shares = balance([token_count(example) for example in examples], self.job.group.size)

        def passes_of(share: list[int]) -> _Passes:
            own = [lengths[place] for place in share]
            parts = (cut_padded if self._decoder.pads else cut)(own, most_tokens)
            return [([share[n] for n in part], self._tokens([own[n] for n in part])) for part in parts]

        return [passes_of(shares[rank]) for rank in ranks]

    def _cut_trees(self, rows: list[Row], ranks: Iterable[int], most_tokens: int) -> list[_Passes]:
        tokens = [row["input_ids"][: useful_length(row)] for row in rows]
        if not self.job.device.on_gpu:  # its limit is for speed, and a long prompt must not use it up
            most_tokens += max(map(len, tokens))
        every = cut_sharing(tokens, self.job.group.size, most_tokens)
        return [every[rank] for rank in ranks]

    @property
    def _as_trees(self) -> bool:
        """Not where a token depends on more than its ancestors' keys: a state, an image, a length."""
        return (
            self.prefixes_repeat
            and not (self._decoder.has_state or self.vision)
            and rope_switch(self.model.config) == math.inf
        )

    def cross_entropy(self, rows: list[Row], weight: float) -> tuple[Tensor, Tensor]:
        # In fp16 the gradient needs the loss scale, which comes only with the backward pass.
        if self._lacking(rows) or self.job.dtype == torch.float16:
            return super().cross_entropy(rows, weight)
        tokens: list[Tensor] = []

        def finish(hidden: Tensor, head: Head) -> Tensor:
            loss, losses = head.cross_entropy(hidden, self._matrix(), weight)
            tokens.append(losses)
            return loss

        return self._pass(rows, finish), tokens[0]

    def _log_probs(self, rows: list[Row]) -> list[Tensor]:
        found = self._pass(rows, lambda hidden, head: head.log_probs(hidden, self._matrix()))
        return list(found.split([int((row["labels"][1:] != IGNORED).sum()) for row in rows]))

    def class_logits(self, rows: list[Row]) -> Tensor:
        def classify(hidden: Tensor, _: Head) -> Tensor:
            with self.job.autocast():
                return self.model.score(hidden).float()

        return self._pass([self._with_labels(row) for row in rows], classify)

    def release(self) -> None:
        if isinstance(self._decoder, StockDecoder):
            self._decoder.release()

    def token_step(self) -> TokenStep | None:
        if self.vision or not (isinstance(self._decoder, FusedDecoder) and self._decoder.is_folded):
            return None
        self._decoder.take_adapters()
        self._token_step = self._token_step or self._decoder.token_step()
        return self._token_step

    def use_less_memory(self) -> bool:
        if self._sharded or not self._budget or self._retries == _RETRIES:
            return False
        self._budget, self._retries = self._budget.smaller(), self._retries + 1
        return True

    def _pass(self, rows: list[Row], finish: Callable[[Tensor, Head], Tensor]) -> Tensor:
        budget, batch = self._budget, PackedBatch.of(rows, self.job.device, self._as_trees)
        assert budget
        savings = budget.savings(
            self._longest_pass or self._tokens([len(batch.ids)] if batch.tree else batch.lengths)
        )

        def one_pass() -> Tensor:
            with self._autocast():
                hidden = self._decoder(batch, savings).to(self.job.dtype)
            return finish(
                hidden,
                Head.of(self.model.config, self._ops, batch.targets, budget.head_chunk, self.temperature),
            )

        return self.module(one_pass)

    def _autocast(self) -> AbstractContextManager:
        return nullcontext() if self._fused else self.job.autocast()

    def _tokens(self, lengths: list[int]) -> int:
        return len(lengths) * max(lengths) if self._decoder.pads else sum(lengths)

    def _matrix(self) -> Tensor:
        return self.model.get_output_embeddings().weight

    def _with_labels(self, row: Row) -> Row:
        """A classifier reads a row's last token that is not padding, as if that one predicted the class."""
        if "labels" in row:
            return row
        places = np.flatnonzero(row["input_ids"] != self.job.plan.data["pad_token_id"])
        return row | {"labels": np.append(np.full(places.max(initial=0) + 1, IGNORED), 0)}

    def _note_slow(self, why: str | None) -> None:
        if why:
            self.job.log.note(f"`fast` runs without its GPU kernels, and so slower: {why}.")

    def _get_ready(self) -> None:
        """The kernels are compiled in the first round, when the gradients have their buffer."""
        self._rounds += 1
        if self._ops is plain or self._rounds > 2:
            return
        self.job.log.phase("compiling" if self._rounds == 1 else "training")
        if self._rounds == 1:
            if not self._sharded:
                self._compile()
            if isinstance(self._decoder, StockDecoder):
                self._note_slow(self._decoder.check_kernels(self.job.dtype))

    def _compile(self) -> None:
        from nbfinetune.train.engines.fast.compiling import compiling_only

        job, batch = self.job, PackedBatch.of_lengths([128], self.job.device)
        with compiling_only(job.device.torch_device), job.device.fork_rng(), torch.enable_grad():
            self._decoder.take_adapters()
            with self._autocast():
                hidden = self._decoder(batch, Savings())
            if self.model.get_output_embeddings() is not None:
                head = Head.of(self.model.config, self._ops, batch.targets, 128, self.temperature)
                head.run(hidden.detach().to(job.dtype), self._matrix().detach())
            if hidden.requires_grad:
                with torch.autograd.set_multithreading_enabled(False):
                    hidden.backward(torch.zeros_like(hidden))
        self.model.zero_grad(set_to_none=False)

    def _measured_budget(self) -> MemoryBudget:
        job, config, number = self.job, self.model.config.get_text_config(), self.job.dtype.itemsize
        with self._autocast():
            layers = self._decoder.measure()
        head = self.model.get_output_embeddings()
        if head is not None and head.weight.requires_grad:
            layers["scratch"] += 8 * head.weight.numel()
        free, held = job.device.memory(job.group.size)  # only now has cuBLAS taken its workspace
        room = room_for_activations(free, held, job.recipe.compute.max_memory, job.device.on_gpu)
        trained = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        # A resumed run has loaded its optimizer's state. A new one makes it at the first update.
        room -= 0 if whole_checkpoints(job.folder) else 8 * trained
        copies = 4 if self._ops is plain and number < 4 else 0
        copies += 4 * (self._ops is plain and bool(self._config.get("final_logit_softcapping")))
        logits = config.vocab_size * (number + copies) if head is not None else 1
        stream = config.hidden_size * number
        return MemoryBudget(
            max(room, 0),
            job.device.on_gpu,
            len(self._decoder.layers),
            layers["kept"],
            layers["kept_fixed"],
            stream,
            logits,
            layers["scratch"],
            layers.get("kept_by_mlp", 0),
        )

    def _estimated_budget(self) -> MemoryBudget:
        """The same on all ranks, since a rank cannot start a pass again alone."""
        job = self.job
        free = min(job.group.gather(sum(job.device.memory(job.group.size))))
        setting = job.plan.memory_setting(job.recipe, self._config)
        assert setting  # or the plan would not have chosen `fast`
        return sharded_budget(replace(setting, ranks=job.group.size), free)
