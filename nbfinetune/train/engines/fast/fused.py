"""The decoder's forward and backward passes, written out by hand. It is the quicker of the two decoders.

It reads the weights of the stock Transformers and PEFT model and adds to their `.grad`, so optimizers,
checkpoints and exports see nothing unusual.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbfinetune.inference.slots import Attend, TokenStep
from nbfinetune.model.loading import rope_switch
from nbfinetune.plan.memory.budget import Savings
from nbfinetune.train.device import Device
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.layer import Layer, Norm, Positions, linear_groups
from nbfinetune.train.engines.fast.projections import Buffers, Folded


class _Input(NamedTuple):
    """All that is kept of a layer that will be recomputed."""

    stream: Tensor
    rng_state: dict[str, Any] | None


class FusedDecoder:
    pads = has_state = False

    def __init__(
        self, model: Any, ops: ModuleType, dtype: torch.dtype, device: Device, fp8: bool = False
    ) -> None:
        self._body = body = model.get_decoder()
        self._device, self._rope_switch = device, rope_switch(model.config)
        groups = [group for layer in body.layers for group in linear_groups(layer)]
        self._buffers = buffers = Buffers.for_groups(groups, ops, dtype, device.torch_device, fp8)
        with torch.no_grad():
            self.layers = [
                Layer(each, model.config, buffers, device, each is body.layers[-1]) for each in body.layers
            ]
        self.is_folded = all(isinstance(each, Folded) for layer in self.layers for each in layer.projections)
        self._norm = Norm(body.norm, buffers)
        # It gives the angles their dtype, and makes autograd call our backward pass.
        self._anchor = torch.empty(0, device=device.torch_device, requires_grad=True)
        self._copiers: list[Any] | None = None

    @torch.no_grad()
    def take_adapters(self) -> None:
        """Call it whenever the parameters have changed."""
        if self._copiers is None:  # only now do the parameters have their gradients' buffer
            blocks = [each.adapter_blocks() for layer in self.layers for each in layer.projections]
            inward, outward = ([block for pair in blocks for block in pair[way]] for way in (0, 1))
            copier = self._buffers.ops.copier
            self._copiers = [copier(inward, add=False), copier(outward, add=True)] if inward else []
        if self._copiers:
            self._copiers[0]()

    def __call__(self, batch: PackedBatch, savings: Savings) -> Tensor:
        """The hidden states at `batch.predicting`."""
        if not torch.is_grad_enabled():
            return self.forward(batch, savings, for_backward=False)[0]
        return _Pass.apply(self._anchor, self, batch, savings)

    def token_step(self) -> TokenStep:
        return TokenStep(self._next_hidden, (self._buffers.dtype, self._body.layers[0].self_attn.head_dim))

    def _next_hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        angles = [each[0].contiguous() for each in self._body.rotary_emb(self._anchor, positions[None])]
        stream = self._body.embed_tokens(tokens).to(self._buffers.dtype)
        norms = [*(layer.first_norm for layer in self.layers), self._norm]
        with torch.autocast(stream.device.type, enabled=False):  # on a GPU it would turn sums into fp32
            x = norms[0].forward(stream)[0]
            for layer, after in zip(self.layers, norms[1:], strict=True):
                stream, x = layer.next_tokens(x, stream, angles, attend, after)
        return x

    def _embed(self, batch: PackedBatch, tile: int = 0) -> tuple[Tensor, Positions]:
        cos, sin = batch.angles(self._body.rotary_emb, self._rope_switch, self._anchor)
        embedded = self._body.embed_tokens(batch.ids).to(self._buffers.dtype)
        return embedded, Positions(batch, cos[0].contiguous(), sin[0].contiguous(), tile)

    def forward(self, batch: PackedBatch, savings: Savings, for_backward: bool) -> tuple[Tensor, list[Any]]:
        """Also returns what `backward` needs."""
        with torch.set_grad_enabled(for_backward):
            stream, at = self._embed(batch, savings.tile)
        tape: list[Any] = [(stream if stream.requires_grad else None, at)]
        stream = stream.detach()
        for number, layer in enumerate(self.layers):
            again = for_backward and number < savings.recomputed
            if again:
                kept = self._device.offload(stream) if number < savings.offloaded else stream
                tape.append(_Input(kept, layer.dropout_state()))
            stream, saved = layer.forward(stream, at)
            if for_backward and not again:
                tape.append(saved)
            del saved
        hidden, saved_by_norm = self._norm.forward(stream)
        return hidden, [*tape, saved_by_norm]

    def backward(self, grad: Tensor, tape: list[Any]) -> None:
        """Empties `tape` as it goes, so that each activation is freed after its last use."""
        embedded, at = tape.pop(0)
        grad = self._norm.backward(grad.contiguous(), tape.pop(), None)
        for number, layer in reversed(list(enumerate(self.layers))):
            saved = self._again(layer, tape.pop(), at) if isinstance(tape[-1], _Input) else tape.pop()
            grad = layer.backward(grad, saved, at, need_input=number > 0 or embedded is not None)
        if embedded is not None:
            embedded.backward(grad)
        if self._copiers:
            self._copiers[1]()

    def _again(self, layer: Layer, kept: _Input, at: Positions) -> dict[str, Any]:
        stream = kept.stream.to(self._device.torch_device, non_blocking=True)
        with layer.dropping_as_at(kept.rng_state):
            return layer.forward(stream, at, need_output=False)[1]

    def measure(self) -> dict[str, int]:
        """For a MemoryBudget: runs the layers on two short rows, and weighs what they keep."""
        with self._device.fork_rng():  # dropout here must not shift what a resumed run draws
            small, large = self._kept_bytes(16), self._kept_bytes(48)
            tiled = (max(self._kept_bytes(48, tile=48)) - max(self._kept_bytes(16, tile=48))) // 32
        kept = max((more - less) // 32 for less, more in zip(small, large, strict=True))
        scratch = max(each.scratch_bytes for layer in self.layers for each in layer.projections)
        return {
            "kept": kept,
            "kept_fixed": max(max(small) - 16 * kept, 0),
            "scratch": scratch,
            "kept_by_mlp": kept - tiled,
        }

    @torch.no_grad()
    def _kept_bytes(self, tokens: int, tile: int = 0) -> list[int]:
        stream, at = self._embed(PackedBatch.of_lengths([tokens], self._device), tile)
        by_autograd: list[Tensor] = []

        def note(tensor: Tensor) -> Tensor:
            by_autograd.append(tensor.detach())
            return by_autograd[-1]

        sizes, layers = [], self.layers[:-1] or self.layers  # the last keeps less, unless all is trained
        for layer in layers[:1] if tile else layers:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                saved = layer.forward(stream, at, need_output=not tile)[1]
            storages = [tensor.untyped_storage() for tensor in _tensors_in([saved, by_autograd])]
            held = {storage.data_ptr(): storage.nbytes() for storage in storages}
            weights = {parameter.untyped_storage().data_ptr() for parameter in layer.module.parameters()}
            sizes.append(sum(size for address, size in held.items() if address not in weights))
            by_autograd.clear()
        return sizes


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, decoder: FusedDecoder, batch: PackedBatch, savings: Savings
    ) -> Tensor:
        hidden, ctx.tape = decoder.forward(batch, savings, for_backward=True)
        ctx.decoder = decoder
        return hidden

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.decoder.backward(grad, ctx.tape)
        return None, None, None, None


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
