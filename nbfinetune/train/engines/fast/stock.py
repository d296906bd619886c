"""The model's own decoder under autograd, on rows laid end to end.

It is for any family that the fused decoder does not know, and for FSDP and ZeRO, which gather weights and
collect gradients in hooks that only fire if each layer is called. Until `release`, attention and the
experts go through Transformers' interfaces to our functions, and some modules have a quicker forward pass.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import GradientCheckpointingLayer

from nbfinetune.compat import enable_checkpointing
from nbfinetune.model import row_attention
from nbfinetune.model.loading import is_mixer, rope_switch
from nbfinetune.model.routed_experts import RoutedExperts
from nbfinetune.model.vision import Vision
from nbfinetune.plan.memory.budget import Savings
from nbfinetune.train.device import Device
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.folded_modules import FoldedModules
from nbfinetune.train.engines.fast.kernel_attention import attend
from nbfinetune.train.engines.fast.quick_modules import QuickModules

_OF_THE_PACK = "attention_mask", "position_ids"


class StockDecoder:
    def __init__(
        self,
        model: Any,
        ops: ModuleType,
        dtype: torch.dtype,
        device: Device,
        vision: Vision | None = None,
        strategy: str = "ddp",
        fp8: bool = False,
    ) -> None:
        self._body, self._device, self._vision = model.get_decoder(), device, vision
        whole = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._with_towers = whole.base_model
        if vision:  # an encoder that is trained would keep far more than the rest
            enable_checkpointing(self._with_towers, None)
        self._batch: PackedBatch | None = None
        self._own_attention = self._body.config._attn_implementation
        self.layers = [each for each in self._body.modules() if isinstance(each, GradientCheckpointingLayer)]
        self._experts = RoutedExperts(self._body)
        enable_checkpointing(self._body, None)
        self._recompute(0)
        mixers = [module for layer in self.layers for module in layer.modules() if is_mixer(module)]
        self.attend: Callable | None = partial(attend, ops) if hasattr(ops, "takes_head") else None
        """With a batch as its first argument, a row_attention.Kernel."""
        # Under ZeRO-3 a module has its weights only while it is called itself.
        modules = [each for layer in self.layers for each in layer.modules() if strategy != "zero3"]
        movable = modules if strategy == "ddp" else []
        self._quick = QuickModules(
            modules,
            ops,
            self._running,
            lambda sharing: FoldedModules(movable, sharing, ops, dtype, device.torch_device, fp8),
        )
        padded = [mixer for mixer in mixers if mixer not in self._quick]
        self.has_state = bool(mixers)
        """Whether some layers carry state along a row ..."""
        self.pads = bool(padded)
        """... and get the rows side by side, padded to the longest."""
        for mixer in padded:
            mixer.register_forward_pre_hook(self._side_by_side, with_kwargs=True)
            mixer.register_forward_hook(self._end_to_end)
        self._rope_switch = rope_switch(model.config)
        if self._rope_switch < math.inf:
            self._body.rotary_emb.register_forward_hook(self._angles_by_row)

    def check_kernels(self, dtype: torch.dtype) -> str | None:
        """Says why, if plain torch has had to take over from some."""
        return self._quick.check_delta_kernels(self._device, dtype)

    def take_adapters(self) -> None:
        """Call it whenever the parameters have changed."""
        self._quick.folded.take_adapters()

    def __call__(self, batch: PackedBatch, savings: Savings) -> Tensor:
        """The hidden states at `batch.predicting`. It does not tile."""
        if self._batch is None:
            self._body.set_attn_implementation(row_attention.NAME)
            self._experts.turn(on=True)
        self._quick.turn(on=True)
        self._batch = batch  # until the next pass: recomputing needs it
        self._recompute(savings.recomputed)
        ids, positions = batch.ids[None], batch.positions[None]
        # With no mask, Transformers would look for the rows' starts, and wait for the GPU to find them.
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
        rows = row_attention.Rows(batch.lengths, partial(self.attend, batch) if self.attend else None)
        body = self._body
        if self._vision and batch.images:
            seen = self._vision.inputs(ids, batch.images)
            spatial = self._vision.positions(ids, batch.lengths, seen)
            inputs |= seen | ({} if spatial is None else {"position_ids": spatial})
            body = partial(self._with_towers, with_images=True)
        with self._offloading(savings.offloaded, len(batch.ids)) if savings.offloaded else nullcontext():
            outputs = body(**inputs, use_cache=False, rows=batch.tree or rows)
        return outputs.last_hidden_state.squeeze(0).index_select(0, batch.predicting)

    def release(self) -> None:
        """Until the next pass the model runs as it was made to, as for generating."""
        if self._batch is not None:
            self._body.set_attn_implementation(self._own_attention)
            self._experts.turn(on=False)
            self._quick.turn(on=False)
        self._batch = None

    def _running(self) -> PackedBatch:
        assert self._batch
        return self._batch

    def _recompute(self, count: int) -> None:
        for number, layer in enumerate(self.layers):
            layer.gradient_checkpointing = number < count

    @contextmanager
    def _offloading(self, layers: int, tokens: int) -> Iterator[None]:
        """The first layers keep their input on the host. Being recomputed, they keep nothing else."""
        shape, done = (1, tokens, self._body.config.hidden_size), list[None]()

        def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
            is_input = len(done) < layers and tensor.shape == shape
            return self._device.offload(tensor.detach()) if is_input else tensor.detach(), tensor.device

        with ExitStack() as stack:
            for layer in self.layers[:layers]:
                stack.enter_context(layer.register_forward_hook(lambda *_: done.append(None)))
            stack.enter_context(
                saved_tensors_hooks(pack, lambda kept: kept[0].to(kept[1], non_blocking=True))
            )
            yield

    def _side_by_side(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Padding on the right changes nothing before it."""
        if not (batch := self._batch):
            return None
        packed = args[0] if args else kwargs["hidden_states"]
        padded = nn.utils.rnn.pad_sequence(list(packed[0].split(batch.lengths)), batch_first=True)
        kwargs = {
            key: None if key in _OF_THE_PACK else kwargs[key]
            for key in kwargs.keys() - {"rows", "with_images"}
        }
        return ((padded, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": padded})

    def _end_to_end(self, _: nn.Module, __: tuple, padded: Tensor) -> Tensor | None:
        if not (batch := self._batch):
            return None
        return torch.cat([row[:length] for row, length in zip(padded.unbind(), batch.lengths, strict=True)])[
            None
        ]

    def _angles_by_row(self, rotary: nn.Module, args: tuple, _: Any) -> Any:
        return self._batch and self._batch.angles(rotary.forward, self._rope_switch, args[0])

    def measure(self) -> dict[str, int]:
        """For a MemoryBudget: runs the layers on two short rows, and weighs what they keep."""
        training = self._body.training
        with self._device.fork_rng(), torch.enable_grad():
            self._body.train()
            small, large = self._kept_bytes(64), self._kept_bytes(128)
        self._body.train(training)
        kept = max((more - less) // 64 for less, more in zip(small, large, strict=True))
        fixed = max(max(2 * less - more for less, more in zip(small, large, strict=True)), 0)
        packed = (getattr(module, "packed_stacks", {}).values() for module in self._body.modules())
        unpacked = max((stack.unpacked_bytes for stacks in packed for stack in stacks), default=0)
        # What a layer keeps whatever the length are weights that it has made, which get a gradient too.
        return {"kept": kept, "kept_fixed": fixed, "scratch": 2 * fixed + unpacked}

    def _kept_bytes(self, tokens: int) -> list[int]:
        row, sizes = np.arange(tokens + 1), list[int]()
        with self._weighing(sizes):
            self(PackedBatch.of([{"input_ids": row, "labels": row}], self._device), Savings())
        return sizes

    @contextmanager
    def _weighing(self, sizes: list[int]) -> Iterator[None]:
        """Appends each layer's bytes. Its tensors are held until its end, so that no two share an address."""
        held: dict[int, Any] = {}
        weights = {parameter.untyped_storage().data_ptr() for parameter in self._body.parameters()}

        def note(tensor: Tensor) -> None:
            held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        def end_layer(*_: Any) -> None:
            sizes.append(sum(storage.nbytes() for address, storage in held.items() if address not in weights))
            held.clear()

        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(layer.register_forward_hook(end_layer))
            stack.enter_context(saved_tensors_hooks(note, lambda _: torch.empty(0)))
            yield
