"""The whole model's pass over one piece of a step."""

import contextlib
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from nbfinetune.model.loading import rope_switch
from nbfinetune.plan.hardware.compiler import triton_obstacle
from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.layer import Layer, Norm, Positions, linear_groups
from nbfinetune.train.engines.fast.projections import Buffers


def choose_ops(model: Any, dtype: torch.dtype, device: torch.device) -> tuple[ModuleType, str | None]:
    """The Triton kernels where they can run; on a GPU where they cannot, also the reason."""
    if device.type != "cuda":
        return plain, None
    if dtype != torch.bfloat16:
        return plain, "they compute in bf16 only"
    if obstacle := triton_obstacle():
        return plain, obstacle
    head_dim = model.get_decoder().layers[0].self_attn.head_dim
    if head_dim > import_module("nbfinetune.train.engines.fast.attention_kernels").LARGEST_HEAD:
        return plain, f"they do not take attention heads of {head_dim}"
    return import_module("nbfinetune.train.engines.fast.kernels"), None


class FlatModel(nn.Module):
    """As a module it holds just the trained parameters, whose gradients lie in one buffer."""

    def __init__(self, model: Any, ops: ModuleType, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        body = model.get_decoder()
        self.trained = nn.ParameterList(
            parameter for parameter in model.parameters() if parameter.requires_grad
        )
        sizes = [-(-parameter.numel() // 4) * 4 for parameter in self.trained]  # each on 16 bytes
        self.gradients = torch.zeros(sum(sizes), device=device)
        for parameter, room in zip(self.trained, self.gradients.split(sizes), strict=True):
            parameter.grad = room[: parameter.numel()].view_as(parameter)

        groups = [group for layer in body.layers for group in linear_groups(layer)]
        self.shop = Buffers.for_groups(groups, ops, dtype, device)
        with torch.no_grad():
            self.layers = [
                Layer(layer, model.config, self.shop, layer is body.layers[-1]) for layer in body.layers
            ]
        self._norm = Norm(body.norm, self.shop)
        # In a tuple, or they would become parts of this module.
        self._stock = body.embed_tokens, body.rotary_emb, model.get_output_embeddings().weight
        self._rope_switch = rope_switch(model.config)
        self._copiers: list[Any] | None = None

    @property
    def head(self) -> Tensor:
        return self._stock[2]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.gradients.zero_()

    def gradient_norm(self) -> Tensor:
        # Not norm(): on a CPU it adds millions of squares one by one, and loses digits.
        return torch.stack([part.square().sum() for part in self.gradients.split(2**24)]).sum().sqrt()

    @torch.no_grad()
    def take_adapters(self) -> None:
        """Call it whenever the parameters have changed."""
        if self._copiers is None:  # only now: loading a checkpoint may have moved the parameters
            blocks = [
                projection.adapter_blocks() for layer in self.layers for projection in layer.projections
            ]
            inward, outward = ([block for pair in blocks for block in pair[way]] for way in (0, 1))
            copier = self.shop.ops.copier
            self._copiers = [copier(inward, add=False), copier(outward, add=True)] if inward else []
        if self._copiers:
            self._copiers[0]()

    @torch.no_grad()
    def embed(self, piece: PackedBatch, train: bool) -> tuple[Tensor, Positions]:
        embeddings, rotary, _ = self._stock
        with torch.set_grad_enabled(train):
            embedded = embeddings(piece.ids).to(self.shop.dtype)
        if max(piece.whole_lengths) <= self._rope_switch:
            cos, sin = rotary(
                self.gradients, piece.positions[None]
            )  # the first argument only gives the dtype
        else:
            # Longrope chooses its factors by the longest row that it is given, so each row asks alone.
            rows = [torch.arange(n, device=self.shop.device)[None] for n in piece.whole_lengths]
            cos, sin = (
                torch.cat([row[:, :n] for row, n in zip(angles, piece.lengths, strict=True)], dim=1)
                for angles in zip(*(rotary(self.gradients, row) for row in rows), strict=True)
            )
        return embedded, Positions(piece, cos[0].contiguous(), sin[0].contiguous())

    @torch.no_grad()
    def forward(
        self, piece: PackedBatch, head_chunk: int, weight: float | None = None, recomputed: int = 0
    ) -> Tensor:
        """The sum of the piece's losses. With a `weight`, also adds that multiple of its gradient.

        The first `recomputed` layers keep only their input, and run again in the backward pass.
        """
        embedded, at = self.embed(piece, train=weight is not None)
        stream, tape = embedded.detach(), []
        for number, layer in enumerate(self.layers):
            again = weight is not None and number < recomputed
            dice = self._dice().get_rng_state() if again and layer.has_dropout else None
            stream, saved = layer.forward(stream, at)
            if weight is not None:
                tape.append({"input": saved["first_norm"][0], "dice": dice} if again else saved)
            del saved
        x, norm_saved = self._norm.forward(stream)
        del stream
        loss = self._head_loss(x, piece.targets, head_chunk, weight)
        if weight is None:
            return loss

        grad = self._norm.backward(x, norm_saved, None)
        del x, norm_saved
        for number, layer in reversed(list(enumerate(self.layers))):
            saved = tape.pop()
            if "input" in saved:
                with self._same_dice(saved["dice"]):
                    saved = layer.forward(saved["input"], at, need_output=False)[1]
            grad = layer.backward(grad, saved, at, need_input=number > 0 or embedded.requires_grad)
        if embedded.requires_grad:
            embedded.backward(grad)
        if self._copiers:
            self._copiers[1]()
        return loss

    def _head_loss(self, x: Tensor, targets: Tensor, chunk: int, weight: float | None) -> Tensor:
        """Replaces `x` with its gradient. The logits of only one chunk ever exist."""
        head, losses = self.head.to(self.shop.dtype), []
        size = -(-len(targets) // -(-len(targets) // chunk) // 2) * 2  # even, to keep targets on 16 bytes
        for rows, row_targets in zip(x.split(size), targets.split(size), strict=True):
            logits = rows @ head.T
            losses.append(self.shop.ops.cross_entropy(logits, row_targets, weight or 0.0))
            if weight is not None:
                if (head_grad := self.head.grad) is not None:
                    if head_grad.dtype == logits.dtype:
                        head_grad.addmm_(logits.T, rows)
                    else:
                        head_grad.add_(logits.T @ rows)
                torch.mm(logits, head, out=rows)
            del logits
        return torch.cat(losses).sum()

    def _dice(self) -> Any:
        return torch.cuda if self.shop.device.type == "cuda" else torch

    @contextlib.contextmanager
    def _same_dice(self, state: Tensor | None) -> Iterator[None]:
        """Dropout must drop the same values when a layer runs again."""
        now = None if state is None else self._dice().get_rng_state()
        if state is not None:
            self._dice().set_rng_state(state)
        yield
        if now is not None:
            self._dice().set_rng_state(now)
